"""The files in which replies wait for their load."""
