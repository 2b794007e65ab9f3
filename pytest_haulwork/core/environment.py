"""What the environment says of where the process runs."""

import os


def is_in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")
