"""What a reviewer is told of a change. It travels from xdist's workers as JSON text."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.hiding import hide_env_secrets
from pytest_haulwork.checks.upgrade.revisions.base import Base, Change, active_task
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.core.masking import Secrets
from pytest_haulwork.definitions.project import locate_task
from pytest_haulwork.definitions.task import TEST_FILE

NOT_COMPARED = "rows are not compared"
_LEFT_WITHOUT_TASK = "the table is left without a task"


class Review(Struct):
    """One project's base and its list of changes, as the summary shows them."""

    base: str  # a sentence that names the base, or says why there is none
    changes: list[Change] = []
    left_out: int = 0  # the tasks that --haulwork-changed did not keep
    verdict: str = ""  # where the list has no line: that nothing changes, or why nothing was compared
    lacks_base: bool = False  # and needs one, so that the run fails

    def to_json(self) -> str:
        """Return the review as text that an xdist worker can send."""
        return msgspec.json.encode(self).decode()


def merged(texts: Iterable[str]) -> list[Review]:
    """Combine the workers' reviews into one for each base.

    Only a worker that has run an `upgrade` item knows the changes to tables.
    """
    reviews: dict[str, Review] = {}
    for text in texts:
        review = msgspec.json.decode(text, type=Review)
        known = reviews.setdefault(review.base, review)
        known.verdict = review.verdict or known.verdict
        known.changes = list(dict.fromkeys([*known.changes, *review.changes]))
    for review in reviews.values():
        gone = {Change(change.subject, _LEFT_WITHOUT_TASK) for change in review.changes if change.ends_subject}
        kept = [change for change in review.changes if change not in gone]
        # What happens to rows comes first, and stays in the order of the tasks: the cause before its effects.
        review.changes = sorted(kept, key=lambda change: "" if change.is_of_rows else change.subject)
        if review.changes and not review.verdict.startswith(NOT_COMPARED):
            review.verdict = ""
    return list(reviews.values())


def verdict_on(base: Base, has_upgrade_items: bool) -> str:
    """Return the sentence to show if the list of changes is empty. There is none if no `upgrade` item has run."""
    if base.verdict or has_upgrade_items:
        return base.verdict
    return "" if base.revision.remark and not base.changed else "no change to what these tasks load"


def changes_of(base: Base) -> list[Change]:
    """Return the changes that an `upgrade` item has found, and those that the files alone show."""
    changes = [*base.changes_to_tables, *base.changes_to_schemas]
    with suppress(Fault):  # the base cannot be read, which the items say
        changes = _without_old_secrets(base, changes)
        changes += _changes_to_tasks(base)
    return changes


def _without_old_secrets(base: Base, changes: list[Change]) -> list[Change]:
    """Hide the secrets that only the base's test files have in `env`, since the rows come from the base's scenarios."""
    if not any(change.examples for change in changes):
        return changes
    secrets = Secrets()
    for path in base.changed:
        located = locate_task(path.parent) if path.name == TEST_FILE else None
        if located and (deployed := base.deployed(located[1])):
            hide_env_secrets(secrets, deployed)
    return [replace(change, examples=tuple(map(secrets.mask, change.examples))) for change in changes]


def _changes_to_tasks(base: Base) -> Iterator[Change]:
    """The tasks that production runs and the project no longer has, and the tables that they leave."""
    if not base.retired:
        return
    from pytest_haulwork.rules.dapu.project import listed_for_deletion

    project = base.project
    for deployed in base.retired:
        task = deployed.task
        text = "the task is no longer active" if project.has_task(task.id) else "the task is removed"
        if task.is_under_dapu and task.id not in listed_for_deletion(project):
            text += f", but dapu goes on running it until routes/{project.conf.deletions} lists it"
        yield Change(task.id, text)
        has_table = bool(deployed.versions or task.loads)
        loaders = project.tasks_by_table.get((task.schema, task.table), [])
        if has_table and not any(active_task(project, other) for other in loaders):
            yield Change(task.table_name, _LEFT_WITHOUT_TASK)
