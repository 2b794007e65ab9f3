"""The JSON Schemas of users' files: what the gate checks and `haulwork schema` prints."""
