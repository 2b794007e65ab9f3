"""PostgreSQL: the server, applying ver/, what the catalog says, and scratch copies."""
