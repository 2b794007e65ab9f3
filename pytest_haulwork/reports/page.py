"""The report as one self-contained HTML page."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment

from pytest_haulwork.core.findings import counted
from pytest_haulwork.reports.graph import draw_graph


def render_page(report: dict[str, Any]) -> str:
    """The page for what `build_report` gave."""
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(source)
    return template.render(report=report, graph=draw_graph(report["tasks"]), counted=counted)
