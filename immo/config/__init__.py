"""Every setting, and how presets, files and overrides are read."""
