"""The model of haulwork.test.yaml and haulwork.recorded.yaml."""

import re
from pathlib import Path

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions.base import SqlFile, sql_files
from pytest_haulwork.definitions.contract import Contract
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.definitions.yamlfile import Map, empty_map


class Scenario(Struct, frozen=True):
    name: str
    source: Map
    folder: Path
    kind: str = "fakes"  # or recorded, synthetic, live

    @property
    def expect(self) -> Map:
        return self.source.child("expect")

    @property
    def setup(self) -> tuple[SqlFile, ...]:
        return sql_files(self.source, "setup", self.folder)

    @property
    def window(self) -> Window:
        window = self.source.get("window")
        return Window.parse(window["start"], window["end"]) if window else Window.previous_day()

    @property
    def failing_action(self) -> int | None:
        number = self.expect.child("error").get("action")
        return None if number is None else int(number)


class Tests(Struct, frozen=True):
    source: Map
    folder: Path
    recording: Map | None
    contract: Contract

    @property
    def optional(self) -> set[str]:
        return self.contract.optional_columns

    @property
    def sql_checks(self) -> tuple[SqlFile, ...]:
        return self.contract.sql

    @property
    def live(self) -> Scenario:
        return Scenario("live", self.source.child("live"), self.folder, "live")

    @property
    def redacted(self) -> dict[tuple[str, ...], Position]:
        """The keys that lead to each field of `live.redact`."""
        return self._fields("redact")

    @property
    def kept(self) -> dict[tuple[str, ...], Position]:
        """The same for `live.keep`."""
        return self._fields("keep")

    @property
    def stand_ins(self) -> list[tuple[str, ...]]:
        """The fields whose values the recording has replaced."""
        unasked = self.recording.entries("redacted") if self.recording else []
        return [*self.redacted, *((name,) for name, _ in unasked)]

    def _fields(self, key: str) -> dict[tuple[str, ...], Position]:
        listed = self.live.source.entries(key)
        return {tuple(re.sub(r'\[\*?\]|"', "", path).strip(".").split(".")): where for path, where in listed}

    @property
    def recorded(self) -> Scenario | None:
        return None if self.recording is None else Scenario("recorded", self.recording, self.folder, "recorded")

    @property
    def written(self) -> list[Scenario]:
        named = self.source.child("scenarios")
        return [Scenario(name, named.child(name), self.folder) for name in named]

    @property
    def synthetic(self) -> Scenario:
        return Scenario("synthetic", empty_map(self.source.at()), self.folder, "synthetic")

    @property
    def offline(self) -> list[Scenario]:
        recorded = self.recorded
        return [*self.written, *([recorded] if recorded else [])] or [self.synthetic]
