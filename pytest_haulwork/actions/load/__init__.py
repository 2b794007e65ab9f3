"""The json action, and the steps and checks that it shares with the export. Start at `checked_load` in `action.py`."""
