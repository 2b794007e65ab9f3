"""The scenario `recorded`: a live run, replayed."""

from msgspec.structs import replace

from pytest_haulwork.actions.context import RunSettings
from pytest_haulwork.core import jsontext
from pytest_haulwork.fakes.api import Fake
from pytest_haulwork.fakes.listed import fakes_of
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.kinds.written import Written


class Recorded(Written):
    remedy_for_rows = "if the change is meant, run --haulwork-update"
    remedy_for_unused_fake = "record again"

    def settings(self) -> RunSettings:
        """Nobody wrote a recording's rows, so they excuse no loss."""
        limit = int(self.scenario.source.get("limit", 0))
        return replace(super().settings(), limit=limit, redacted=self.files.tests.stand_ins, lenient=frozenset())

    def variable(self, name: str) -> str | None:
        given = self.scenario.source.child("env")
        return jsontext.as_text(given[name]) if name in given else None

    def transport(self) -> Transport:
        super().transport()
        self.fake_transport.remedy = "the task has changed since it was recorded: run --haulwork-record"
        return self.fake_transport

    def own_fakes(self) -> list[Fake]:
        return fakes_of(self.scenario)
