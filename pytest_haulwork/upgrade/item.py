"""The item `upgrade`. The first to run tries the whole change, for all of them."""

from contextlib import closing
from pathlib import Path

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import NoDatabase
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.secrets import secrets_of
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.store import needs_postgres
from pytest_haulwork.upgrade.bases import bases_of, missing_base
from pytest_haulwork.upgrade.migration import has_other_cols
from pytest_haulwork.upgrade.nights import Night
from pytest_haulwork.upgrade.rehearsal import Rehearsal
from pytest_haulwork.upgrade.revisions.base import Base
from pytest_haulwork.upgrade.scope import Scope
from pytest_haulwork.upgrade.verdicts import NAME, Verdicts


def run_upgrade(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    task = files.task
    base = bases_of(sandbox.session).of(files.project)
    if base is None:
        return Outcome(NAME).add(missing_base(sandbox.session, files.project))
    secrets = secrets_of(task)
    try:
        with secrets.active():
            outcome = _outcome(sandbox, base, files)
    except NoDatabase as reason:
        return Outcome(NAME, needs_database=True).skip(str(reason))
    except Exception as error:
        return Outcome(NAME).add(*as_fault(error, task.where).findings).mask(secrets)
    if not sandbox.session.knows_table(files) and has_other_cols(base, task):
        outcome.notes.append("its `cols` describe another table than before, but no ver/ file changes the real one")
    return outcome.mask(secrets)


def _outcome(sandbox: Sandbox, base: Base, files: TaskFiles) -> Outcome:
    session = sandbox.session
    if not _has_sql(session, files):
        return Outcome(NAME)
    tried = session.shared(_tried_upgrades)
    key = (base, _fixture_source(files))
    # It is taken out, so that an item that is run again is worked out again.
    if files.task.id not in tried.get(key, {}):
        tried[key] = _try_upgrade(sandbox, base, {files.task.id, *_selected(session, base)})
    return tried[key].pop(files.task.id)


def _tried_upgrades(session: Session) -> dict[object, dict[str, Outcome]]:
    """The outcomes by task, for each upgrade that was tried."""
    return {}


def _has_sql(session: Session, files: TaskFiles) -> bool:
    """Without any, the task's table is unknown, and nothing of the base is left for it to meet."""
    return bool(files.project.sql_files) or needs_postgres(session, files, files.tests.usual)


def _fixture_source(files: TaskFiles) -> Path | None:
    """Tasks get the same fakes and variables from fixtures if the same conftest.py is nearest to them."""
    folder = files.task.folder
    return next((above for above in (folder, *folder.parents) if (above / "conftest.py").is_file()), None)


def _selected(session: Session, base: Base) -> list[str]:
    project = base.project
    return [
        task_id for task_id in project.task_ids if ("", NAME) in session.selected.get(project.folder_of(task_id), ())
    ]


def _try_upgrade(fixtures: Sandbox, base: Base, task_ids: set[str]) -> dict[str, Outcome]:
    fixtures.session.postgres.start()
    scope = Scope(base)

    def unchanged() -> Night:
        with closing(Rehearsal(fixtures, base, scope)) as control:
            control.load_base()
            control.repeat_base()
        return control.second_night

    while True:
        with closing(Rehearsal(fixtures, base, scope)) as rehearsal:
            rehearsal.load_base()
            rehearsal.migrate()
            if rehearsal.widen_scope():
                continue
            rehearsal.run_tasks(task_ids)
            base.changes_to_tables += rehearsal.changes()
            return Verdicts(rehearsal, unchanged).outcomes(sorted(task_ids))
