"""The real database: its ledger of applied files, its record of loaded windows, and the locks of the commands."""
