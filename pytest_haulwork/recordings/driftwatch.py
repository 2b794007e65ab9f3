"""Comparing a live run's replies with the recording's."""

import re
from contextlib import suppress

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, listing
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.fakes.api import reply_from
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply, TransportError
from pytest_haulwork.recordings.drift import Drift, SeenShape


class DriftWatcher(Observer):
    def __init__(self, files: TaskFiles, may_break: bool) -> None:
        self._may_break = may_break
        recorded = {fetch.number: SeenShape() for fetch in files.task.fetches}
        fakes = files.tests.recording.entries("fakes") if files.tests.recording else []
        owners = _owners(files.task.fetches, [fake for fake, _ in fakes])
        for fake, where in fakes:
            for listed, _ in fake.entries("reply") if fake.get("restapi") in owners else ():
                with suppress(jsontext.NotJson, TransportError):
                    if (reply := reply_from(listed, files.task.folder, where)).ok:
                        recorded[owners[fake["restapi"]].number].add([reply.json])
        self._live = {fetch.number: SeenShape() for fetch in files.task.fetches}
        self._drifts = {
            fetch.number: Drift(files, fetch, recorded[fetch.number], self._live[fetch.number])
            for fetch in files.task.fetches
        }

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        if isinstance(exchange.reply, Reply) and exchange.reply.ok and not exchange.request.is_login:
            with suppress(jsontext.NotJson):
                self._live[fetch.number].add([exchange.reply.json])

    def after(self, context: ActionContext, action: Action) -> None:
        if action.number in self._drifts and (changes := self._drifts[action.number].others()):
            context.state.outcome.notes.append(f"drift that breaks nothing: {listing(changes, 12)}")

    def before(self, context: ActionContext, action: Action) -> None:
        if not isinstance(action, JsonLoad):
            return
        breaks = [
            found for fetch in context.task.fetches_for(action) for found in self._drifts[fetch.number].breaks(action)
        ]
        context.state.outcome.notes += [f"drift: {finding.message}" for finding in breaks]
        if breaks and self._may_break:
            raise Fault.of(breaks)


def _owners(fetches: list[RestApi], fakes: list[Map]) -> dict[int, RestApi]:
    """The action that each recorded one has become: by its path, and where that has changed, by its place."""
    by_place = dict(enumerate(fetches, 1))
    owners: dict[int, RestApi] = {}
    for fake in fakes:
        if (place := fake.get("restapi")) and place not in owners:
            fitting = [fetch for fetch in fetches if _could_send(fetch, fake)]
            if fitting:
                owners[place] = by_place[place] if by_place.get(place) in fitting else fitting[0]
    return {place: fetch for place, fetch in by_place.items() if fetch not in owners.values()} | owners


def _could_send(fetch: RestApi, fake: Map) -> bool:
    literals = re.split(r"\{\{.*?\}\}|%[A-Z_]\w+%", fetch.request.path.value.partition("?")[0].strip("/"))
    fits_path = re.fullmatch("[^/]+".join(map(re.escape, literals)), fake.get("path", "").strip("/"))
    return bool(fits_path) and (fake.get("api"), fake.get("method")) == (fetch.request.api, fetch.request.method)
