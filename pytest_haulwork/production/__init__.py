"""The real database: the ledger of applied files, applying more of them, and taking turns there."""
