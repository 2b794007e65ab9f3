"""The base and the list of changes, for the terminal and for GitHub's step summary."""

import re
from collections.abc import Iterator

from pytest_haulwork.core.findings import counted, printable
from pytest_haulwork.upgrade.revisions.review import Review

_MOST_IN_TERMINAL = 100
_MOST_IN_MARKDOWN = 2000  # GitHub drops a step summary of more than 1 MB


def review_lines(review: Review, most: int = _MOST_IN_TERMINAL) -> Iterator[str]:
    yield printable(review.base)
    if review.left_out:
        yield f"--haulwork-changed left out {counted(review.left_out, 'task')}"
    if review.changes:
        yield "readers of the warehouse will see:"
    for change in review.changes[:most]:
        yield f"  - {printable(str(change))}"  # the dash keeps a name from passing for a CI command
    if len(review.changes) > most:
        yield f"  - and {len(review.changes) - most:,} more, which --haulwork-report lists"


def review_markdown(review: Review) -> str:
    text = "\n".join(review_lines(review, _MOST_IN_MARKDOWN))
    # In a fence longer than any run of backticks, no name is taken for Markdown, HTML or a link.
    fence = "```" + max(re.findall("`+", text), key=len, default="")
    return f"\n### haulwork\n\n{fence}text\n{text}\n{fence}\n"
