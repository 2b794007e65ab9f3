"""dapu's `conf/conf.yaml`."""

import os
from pathlib import Path

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.validation import CheckedFile, check_file
from pytest_haulwork.definitions.yamlfile import empty_map


class Conf(Struct, frozen=True):
    """The settings that change what a project's SQL sees."""

    schema: str
    prefix: str
    file: CheckedFile


def read_conf(root: Path) -> Conf:
    """The settings of the project in `root`. A value that is missing or invalid has dapu's default."""
    path = root / "conf" / "conf.yaml"
    file = check_file(path, "conf") if os.path.exists(path) else CheckedFile(empty_map(Position(str(path))))
    return Conf(
        schema=file.content.get("DAPU_SCHEMA", "meta").strip(),
        prefix=file.content.get("DAPU_PREFIX", "").strip(),
        file=file,
    )
