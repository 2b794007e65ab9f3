"""What a table must hold: table checks and expected rows."""
