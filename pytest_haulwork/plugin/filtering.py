"""Masking secrets in all that pytest shows or stores: reports, warnings, captured output and the terminal."""

import dataclasses
from collections.abc import Generator
from contextlib import ExitStack, nullcontext
from typing import Any

import pytest

from pytest_haulwork.core.masking import OutputFilter
from pytest_haulwork.definitions.task import DEFINITION_FILE


def filter_output(config: pytest.Config, *database_urls: str | None) -> None:
    """Mask the tasks' secrets and these URLs' passwords, from now to the end of the run."""
    undo = ExitStack()
    config.add_cleanup(undo.close)
    output = undo.enter_context(OutputFilter(database_urls))
    config.pluginmanager.register(_ReportFilter(output))
    if config.getoption("capture", "no") not in ("fd", "sys"):
        config.pluginmanager.register(_StreamFilter(output))
    if config.pluginmanager.has_plugin("terminalreporter"):
        # Interruptions and internal errors are written without a report.
        writer = config.get_terminal_writer()
        write = writer.write
        patch = undo.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(writer, "write", lambda text, **style: write(output.mask(text), **style))


class _ReportFilter:
    """Masks each report where it is made, so that JUnit, xdist and every other reader get the masked one."""

    def __init__(self, output: OutputFilter) -> None:
        self._output = output

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        result = yield
        self._output.forget_tasks()  # not after an interruption, whose traceback is still to be shown
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        for name in ("longrepr", "sections", "user_properties", "wasxfail"):
            if value := getattr(report, name, None):
                setattr(report, name, self._mask_tree(value))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_warning_recorded(self, warning_message: Any) -> None:
        text = str(warning_message.message)
        if (clean := self._output.mask(text)) != text:
            warning_message.message = clean

    def _mask_tree(self, value: Any) -> Any:
        """Mask each text in a traceback, which pytest keeps as a tree of dataclasses and lists."""
        if isinstance(value, str):
            return self._output.mask(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._mask_tree, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
            vars(value).update({name: self._mask_tree(item) for name, item in vars(value).items()})
        return value


class _StreamFilter:
    """Masks stdout and stderr directly where pytest does not capture them, since they then get into no report."""

    def __init__(self, output: OutputFilter) -> None:
        self._output = output

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        runs_tasks = item.path.name == DEFINITION_FILE or "haulwork_run" in getattr(item, "fixturenames", ())
        with self._output.on_streams() if runs_tasks else nullcontext():
            return (yield)
