"""The parts of the `fuzz` item."""
