"""The model of a filecopy action."""

import os

from pytest_haulwork.definitions.actions.base import Action, Pointer, Surroundings
from pytest_haulwork.definitions.yamlfile import Map


class FileCopy(Action, frozen=True):
    origin: Pointer | None
    destination: Pointer | None


def read_filecopy(number: int, source: Map, around: Surroundings) -> FileCopy:
    origin = around.pointer(source.child("origin"))
    name = os.path.basename(origin.place.file) if origin else None
    destination = around.pointer(source.child("destination"), name)
    return FileCopy(number, "filecopy", source, origin, destination)
