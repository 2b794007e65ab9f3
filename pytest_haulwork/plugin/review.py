"""The base in a pytest run: --haulwork-changed, and what the summary says of the change."""

import pytest

from pytest_haulwork.core.findings import short_path
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.plugin.state import TASK, state_of
from pytest_haulwork.upgrade.bases import bases_of
from pytest_haulwork.upgrade.revisions.review import Review, changes_of

_PLUGIN_NAME = "haulwork-review"


def start_review(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_PLUGIN_NAME):
        config.pluginmanager.register(_Reviewer(config), _PLUGIN_NAME)


class _Reviewer:
    """The entry point asks it for `reviews` when the run ends."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._bases = bases_of(state_of(config).session)
        self._task_ids: dict[Project, set[str]] = {}
        self._left_out: dict[Project, set[str]] = {}

    # Before a plugin that splits the items among machines.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tasks = {item: item.stash[TASK] for item in items if TASK in item.stash}
        for files in tasks.values():
            self._task_ids.setdefault(files.project, set()).add(files.task.id)
        if not self._config.option.haulwork_changed:
            return
        self._left_out = {project: self._untouched(project) for project in self._task_ids}
        dropped = {item: files for item, files in tasks.items() if files.task.id in self._left_out[files.project]}
        items[:] = [item for item in items if item not in dropped]
        self._config.hook.pytest_deselected(items=list(dropped))

    def reviews(self) -> list[str]:
        """One Review for each project, as JSON text."""
        options = self._config.option
        if options.haulwork_audit and not options.haulwork_changed:
            return []
        return [self._review(project).to_json() for project in self._task_ids]

    def _untouched(self, project: Project) -> set[str]:
        from pytest_haulwork.upgrade.revisions.touched import TouchedTasks

        base = self._bases.of(project)
        if base is None:
            return set()
        touched = TouchedTasks(base)
        return {task_id for task_id in self._task_ids[project] if not touched.includes(task_id)}

    def _review(self, project: Project) -> Review:
        label = "base" if len(self._task_ids) == 1 else f"base for {short_path(project.routes)}"
        base = self._bases.of(project)
        if base is not None:
            return Review(f"{label}: {base.revision}", changes_of(base), len(self._left_out.get(project, ())))
        effect = "every task is kept" if self._config.option.haulwork_changed else "no upgrade is tried"
        return Review(f"no {label}, so {effect}: {self._bases.missing[project]}")
