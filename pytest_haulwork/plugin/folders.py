"""Finding every task, also in `norecursedirs` and behind broken links.

pytest passes over both, but production looks for tasks there too.
"""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from pytest_haulwork.plugin.startup import plain_imports, speed_up

_DEFINITION_FILE = "haulwork.yaml"
_PLUGIN_NAME = "haulwork-folders"


def task_collector(path: Path, parent: pytest.Collector) -> pytest.Collector:
    """Return the collector for a haulwork.yaml, or for a misnamed file or a broken link in its place."""
    speed_up(parent.config)
    with plain_imports():
        from pytest_haulwork.plugin.nodes import TaskFile
        from pytest_haulwork.plugin.review import start_review

        start_review(parent.config)
    return TaskFile.from_parent(parent, path=path)


def collect_all_tasks(config: pytest.Config, folder: Path, levels_above_tasks: int) -> None:
    """Have pytest collect all tasks below `folder`."""
    plugin = config.pluginmanager.get_plugin(_PLUGIN_NAME)
    if not isinstance(plugin, _TaskFinder):
        plugin = _TaskFinder()
        config.pluginmanager.register(plugin, _PLUGIN_NAME)
    plugin.levels.setdefault(folder, levels_above_tasks)


class _TaskFinder:
    """Changes how pytest collects the folders between `routes` and its tasks."""

    def __init__(self) -> None:
        self.levels: dict[Path, int] = {}  # how far above the tasks each folder is

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        levels = self.levels.get(collector.path)
        if levels is None or not isinstance(collector, pytest.Directory):
            return (yield)
        if levels == 0:
            report = yield
            report.result += _broken_links(collector, [_DEFINITION_FILE])
            return report
        with _without_norecursedirs(collector.config):
            report = yield
        if report.passed:
            self.levels |= {node.path: levels - 1 for node in report.result if isinstance(node, pytest.Directory)}
            names = set(os.listdir(collector.path)) - {node.name for node in report.result}
            report.result += _broken_links(collector, sorted(name for name in names if "." not in name))
        return report


@contextmanager
def _without_norecursedirs(config: pytest.Config) -> Iterator[None]:
    """Switch `norecursedirs` off, except for hidden folders. `--ignore` and `collect_ignore` still apply."""
    patterns = config.getini("norecursedirs")
    kept = list(patterns)
    patterns[:] = [".*"]
    try:
        yield
    finally:
        patterns[:1] = kept


def _broken_links(parent: pytest.Directory, names: list[str]) -> Iterator[pytest.Collector]:
    for name in names:
        path = os.path.join(parent.path, name)
        is_broken = os.path.islink(path) and not os.path.exists(path)
        if is_broken and not parent.ihook.pytest_ignore_collect(collection_path=Path(path), config=parent.config):
            yield task_collector(Path(path), parent)
