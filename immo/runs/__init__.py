"""Run folders and the formats stored in them."""
