"""`haulwork new`: check the options, and say what was made."""

import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from pytest_haulwork import HaulworkError
from pytest_haulwork.cli.output import print_findings, remark, say
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import short_path
from pytest_haulwork.generators.new.task import NewTask, TaskSource, TaskWouldFail, make_task
from pytest_haulwork.scenarios.session import Session


def new_command(session: Session, options: Namespace) -> int:
    """Make a task, and return the exit status: 0 if it loads all the records that the API shows."""
    if bool(options.url) == bool(options.openapi) or (options.url and options.operation):
        raise HaulworkError("give either --url URL, or --openapi FILE_OR_URL with --operation ID")
    if options.token_env is not None:
        _check_token_env(options.token_env, is_needed_now=bool(options.url))
    if options.openapi and (options.header or options.json):
        raise HaulworkError("--header and --json go with --url")
    headers = _read_headers(options.header)
    body = None if options.json is None else _read_body(options.json)
    source = TaskSource(options.url, options.openapi, options.operation, options.token_env, headers, body)
    try:
        task = make_task(session, options.task, source)
    except TaskWouldFail as failure:
        for finding in failure.findings:  # without their lines, since those files are gone
            print(finding.text, file=sys.stderr)
        remark("nothing was written, since the task would not work")
        return 1
    print_findings(task.warnings)
    _print_summary(task)
    return 0 if task.draft.is_usable else 1


def _check_token_env(name: str, *, is_needed_now: bool) -> None:
    # The word is not repeated unless it is plainly a name, since it may be the token itself.
    is_plainly_a_name = re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) and name not in os.environ.values()
    if not (is_plainly_a_name or (name.isidentifier() and name in os.environ)):
        raise HaulworkError("--token-env takes the name of a variable, such as SHOP_TOKEN, and not the token")
    if is_needed_now and not os.environ.get(name):
        raise HaulworkError("the variable that --token-env names is not set: export it, with the token as its value")


def _read_headers(arguments: list[str]) -> dict[str, str]:
    """Return the headers of `--header`. As in curl, `Name:` sends nothing, and `Name;` an empty value."""
    texts = [_read_argument("--header", argument) for argument in arguments]
    headers = {}
    for line in filter(str.strip, "\n".join(texts).splitlines()):
        found = re.fullmatch(r"([\w.-]+)(?::(.*)|;)", line.strip())
        if found is None:  # the line is not repeated, since it may be a token
            raise HaulworkError("--header takes a name and a value, as in --header 'X-Api-Version: 3'")
        if found[2] != "":
            headers[found[1]] = (found[2] or "").strip()
    return headers


def _read_body(argument: str) -> Any:
    try:
        body = jsontext.loads(_read_argument("--json", argument).encode(errors="replace"))
    except jsontext.NotJson as reason:
        raise HaulworkError(f"the body of --json is not JSON: {reason}") from None
    if not isinstance(body, dict | list):
        raise HaulworkError("""--json takes an object or a list, as in --json '{"state": "open"}'""")
    return body


def _read_argument(option: str, argument: str) -> str:
    """Return an option's text. As in curl, `@FILE` stands for that file, and `@-` for the standard input."""
    if not argument.startswith("@"):
        return argument
    try:
        return sys.stdin.read() if argument == "@-" else Path(argument[1:]).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise HaulworkError(f"the file of {option} cannot be read: {error}") from None


def _print_summary(task: NewTask) -> None:
    draft = task.draft
    for path in task.written:
        say(f"wrote {short_path(path)}")
    for note in draft.notes:
        say(note)
    for name in draft.variables:
        say(f"The request held a secret, which the files call %{name}%. Export {name} before a live run.")
    for doubt in draft.doubts:
        for line in f"Not finished: {doubt}".splitlines():
            say(line)
    folder = short_path(draft.folder)
    if draft.doubts or not task.is_recorded:
        say(f"To record real replies: pytest {folder} --haulwork-record")
    else:
        say(f"Test it: pytest {folder}")
    if not draft.doubts:
        say("dapu will load it." if draft.is_under_dapu else f"Load it: haulwork run {draft.task_id} --db URL")
