"""Finding every task. pytest passes over `norecursedirs` and broken links, where production looks for tasks too."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from pytest_haulwork.plugin.startup import plain_imports, speed_up

_DEFINITION_FILE = "haulwork.yaml"
_PLUGIN_NAME = "haulwork-folders"


def task_collector(path: Path, parent: pytest.Collector) -> pytest.Collector:
    """The collector of a haulwork.yaml, or of what stands in its place."""
    speed_up(parent.config)
    with plain_imports():
        from pytest_haulwork.plugin.nodes import TaskFile
        from pytest_haulwork.plugin.review import start_review

        start_review(parent.config)
    return TaskFile.from_parent(parent, path=path)


def miss_no_task(config: pytest.Config, folder: Path, levels_above_tasks: int) -> None:
    """Have all tasks below `folder` collected."""
    plugin = config.pluginmanager.get_plugin(_PLUGIN_NAME)
    if not isinstance(plugin, _Folders):
        plugin = _Folders()
        config.pluginmanager.register(plugin, _PLUGIN_NAME)
    plugin.levels.setdefault(folder, levels_above_tasks)


class _Folders:
    def __init__(self) -> None:
        self.levels: dict[Path, int] = {}  # how far above the tasks each folder is

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        levels = self.levels.get(collector.path)
        if levels is None or not report.passed or not isinstance(collector, pytest.Directory):
            return report
        if levels == 0:
            report.result += _broken_link(collector, collector.path / _DEFINITION_FILE)
            return report
        report.result += _missed_folders(collector, {node.name for node in report.result})
        for node in report.result:
            if isinstance(node, pytest.Directory):
                self.levels[node.path] = levels - 1
        return report


def _missed_folders(parent: pytest.Directory, collected: set[str]) -> Iterator[pytest.Collector]:
    for name in sorted(set(os.listdir(parent.path)) - collected):
        path = parent.path / name
        if "." in name:  # no part of a task's id
            continue
        if not path.is_dir():
            yield from _broken_link(parent, path)
        elif not _is_left_out(parent, path):
            yield parent.ihook.pytest_collect_directory(path=path, parent=parent)


def _broken_link(parent: pytest.Directory, path: Path) -> Iterator[pytest.Collector]:
    if os.path.islink(path) and not os.path.exists(path) and not _is_left_out(parent, path):
        yield task_collector(path, parent)


def _is_left_out(parent: pytest.Directory, path: Path) -> bool:
    """Whether anything but `norecursedirs` leaves it out, such as `--ignore` or `collect_ignore`."""
    patterns = parent.config.getini("norecursedirs")
    kept = list(patterns)
    patterns.clear()
    try:
        return bool(parent.ihook.pytest_ignore_collect(collection_path=path, config=parent.config))
    finally:
        patterns.extend(kept)
