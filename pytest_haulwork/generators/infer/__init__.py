"""The work of `haulwork infer`, which starts in `inference.py`."""
