"""Test API-to-table pipelines with pytest. Plugin authors import from `pytest_haulwork.actions.api`."""


class HaulworkWarning(UserWarning):
    """Something worth a look that fails a test only under `--haulwork-strict`."""


class HaulworkError(Exception):
    """A task is wrong or could not be run. The text gives file, line and remedy."""
