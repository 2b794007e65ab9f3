"""Comparing a run with its base: --haulwork-changed, and what the summary says of the change."""

import pytest

from pytest_haulwork.checks.upgrade.bases import Review, bases_of, changes_of, requires_base, tries_upgrades, verdict_on
from pytest_haulwork.core.findings import short_path
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.plugin.state import TASK, session_of

_PLUGIN_NAME = "haulwork-review"


def start_review(config: pytest.Config) -> None:
    """Register the reviewer, unless that is done."""
    if not config.pluginmanager.has_plugin(_PLUGIN_NAME):
        config.pluginmanager.register(_Reviewer(config), _PLUGIN_NAME)


class _Reviewer:
    """Deselects the unchanged tasks, and gives the entry point its `reviews` when the run ends."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session = session_of(config)
        self._bases = bases_of(self._session)
        self._task_ids: dict[Project, set[str]] = {}
        self._left_out: dict[Project, set[str]] = {}

    # Before a plugin that splits the items among machines.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tasks = {item: item.stash[TASK] for item in items if TASK in item.stash}
        for files in tasks.values():
            self._task_ids.setdefault(files.project, set()).add(files.task.id)
        self._require_named_bases()
        if not self._config.option.haulwork_changed:
            return
        self._left_out = {project: self._unchanged_tasks(project) for project in self._task_ids}
        dropped = {item: files for item, files in tasks.items() if files.task.id in self._left_out[files.project]}
        items[:] = [item for item in items if item not in dropped]
        self._config.hook.pytest_deselected(items=list(dropped))

    def reviews(self) -> list[str]:
        """Return one Review for each project, as JSON text. A missing base is told only where the run would use one."""
        options = self._config.option
        if options.haulwork_audit and not options.haulwork_changed:
            return []
        wants_a_base = options.haulwork_changed or tries_upgrades(self._session)
        projects = [project for project in self._task_ids if wants_a_base or self._bases.of(project)]
        return [self._review(project).to_json() for project in projects]

    def _require_named_bases(self) -> None:
        """Raise pytest.UsageError if a project lacks the named base. The preflight may not have seen that project."""
        if self._session.options.base in ("", "none") or hasattr(self._config, "workerinput"):
            return
        for project in self._task_ids:
            if self._bases.of(project) is None:
                raise pytest.UsageError(f"--haulwork-base: {self._bases.missing[project]}")

    def _unchanged_tasks(self, project: Project) -> set[str]:
        from pytest_haulwork.checks.upgrade.revisions.touched import TouchedTasks

        base = self._bases.of(project)
        if base is None:
            return set()
        touched = TouchedTasks(base)
        return {task_id for task_id in self._task_ids[project] if not touched.includes(task_id)}

    def _review(self, project: Project) -> Review:
        label = "base" if len(self._task_ids) == 1 else f"base for {short_path(project.routes)}"
        base = self._bases.of(project)
        if base is not None:
            left_out = self._left_out.get(project, set())
            verdict = verdict_on(base, any(map(base.is_affected, self._task_ids[project] - left_out)))
            return Review(f"{label}: {base.revision}", changes_of(base), len(left_out), verdict)
        effect = "every task is tested" if self._config.option.haulwork_changed else "no change is tried on its tables"
        text = f"no {label} (the git revision that production runs), so {effect}: {self._bases.missing[project]}"
        if requires_base(self._session, project):
            return Review(f"{text}. This run fails without one, unless it has --haulwork-base=none", lacks_base=True)
        return Review(text)
