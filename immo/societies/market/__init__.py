"""Play money for the `economy` society: deals, a ledger, and a population that lives off its earnings."""
