"""Users' own problems: tables in any usual format, and folders of photos."""
