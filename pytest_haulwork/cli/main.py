"""The command line: parsing its arguments, and calling the subcommand."""

import argparse
import gc
import os
import sys
from contextlib import closing

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.masking import filtered_output
from pytest_haulwork.core.process import sigterm_as_interrupt


class _PrintVersion(argparse.Action):
    """Prints the version, which it looks up only when asked.

    argparse's own action wants the text beforehand, and looking that up would slow every command.
    """

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"haulwork {version('pytest-haulwork')}")
        parser.exit()


def _parse_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 256):
        raise argparse.ArgumentTypeError("give a number from 1 to 256")
    return int(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="haulwork", description="Tools for haulwork.yaml tasks. To test: pytest routes/"
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    task = "a task's id (route.schema.table) or its path"

    init = commands.add_parser("init", help="write a passing haulwork.test.yaml where there is none")
    init.add_argument("tasks", nargs="*", metavar="TASK", help=f"{task}; by default all under the current folder")

    new = commands.add_parser("new", help="make a whole tested task from a URL or an OpenAPI operation")
    new.add_argument("task", metavar="ROUTE.SCHEMA.TABLE")
    new.add_argument("--url", help="send this request, and record its replies")
    new.add_argument("-H", "--header", metavar="'NAME: VALUE'", action="append", default=[], help="send this header")
    new.add_argument("--json", metavar="BODY", help="send a POST with this JSON, or with that in @FILE")
    new.add_argument("--openapi", metavar="FILE_OR_URL", help="take the request and the columns from this document")
    new.add_argument("--operation", metavar="ID", help="the document's operationId, or a path")
    new.add_argument("--token-env", metavar="NAME", help="the variable that holds a bearer token")

    schema = commands.add_parser("schema", help="print a file's JSON Schema, for editors")
    schema.add_argument("file", choices=["definition", "route", "test"])

    infer = commands.add_parser("infer", help="print cols and DDL from a task's schema, recording or fakes")
    infer.add_argument("tasks", nargs=1, metavar="TASK", help=task)
    infer.add_argument(
        "--write", action="store_true", help="add the new columns to `cols`, and to the table in a new ver/ file"
    )

    odcs = commands.add_parser("odcs", help="print the tasks' tables and checks in the Open Data Contract Standard")
    pact = commands.add_parser("pact", help="print a Pact file, with which an API's team can test what the tasks need")
    pact.add_argument("--dir", metavar="FOLDER", help="write a file for each API into this folder")

    shell = commands.add_parser("shell", help="run a scenario, and open psql on the tables that it has left")
    shell.add_argument("target", metavar="TASK[::SCENARIO]", help=f"{task}; by default its usual scenario runs")
    shell.add_argument(
        "-c", dest="commands", metavar="SQL", action="append", default=[], help="run this command, and exit"
    )

    run = commands.add_parser("run", help="load tasks from the real API into a database")
    deploy = commands.add_parser("deploy", help="apply the pending ver/ files to a database")
    for command in (odcs, pact, run, deploy):
        command.add_argument("tasks", nargs="+", metavar="TASK", help=f"{task}; a folder stands for the tasks in it")
    for command in (run, deploy):
        command.add_argument(
            "--db", metavar="URL", required=True, help="the database; PGPASSWORD can hold its password"
        )
    deploy.add_argument("--dry-run", action="store_true", help="list the pending files, and change nothing")
    deploy.add_argument(
        "--assume-applied",
        action="store_true",
        help="for tables that exist but were never deployed, record their ver/ files as applied without running them",
    )
    run.add_argument("--start", metavar="T", help="load from this time, in ISO 8601; by default all that is missing")
    run.add_argument("--end", metavar="T", help="load up to this time, which is not included")
    run.add_argument("--dry-run", action="store_true", help="list the windows, and send nothing")
    instead = run.add_mutually_exclusive_group()
    instead.add_argument("--resume", action="store_true", help="load the replies that a failed run has kept")
    for option, state, help_text in (
        ("--assume-loaded", "assumed", "record --start to --end as loaded, without loading it"),
        ("--forget", "forgotten", "record --start to --end as missing, so that the next run loads it"),
    ):
        instead.add_argument(option, dest="mark", action="store_const", const=state, help=help_text)
    run.add_argument("--concurrency", metavar="N", type=_parse_count, help="send up to N requests of a task at once")
    run.add_argument("--jobs", metavar="N", type=_parse_count, default=1, help="run up to N independent tasks at once")
    run.add_argument("--quiet", action="store_true", help="print only warnings and errors")
    for command in (init, new, infer, shell, odcs, pact, run, deploy):
        command.add_argument(
            "--plugin", metavar="MODULE", action="append", default=[], help="load hooks from this module or file"
        )
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and return its exit status.

    Passwords are masked in every argument, because a database's URL in the wrong place comes back in the error.
    """
    if arguments is None:  # the process is ours, and its imports leave no garbage to search for
        gc.set_threshold(100_000)
    words = sys.argv[1:] if arguments is None else arguments
    with filtered_output(*words, os.environ.get("HAULWORK_DB")):
        return _run_and_explain_errors(_build_parser().parse_args(words))


def _run_and_explain_errors(options: argparse.Namespace) -> int:
    try:
        with sigterm_as_interrupt():
            return _dispatch(options)
    except HaulworkError as error:
        print(f"haulwork: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("haulwork: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at its exit
        return 141


def _dispatch(options: argparse.Namespace) -> int:
    if options.command == "schema":
        import json

        from pytest_haulwork.definitions.keys import BY_NAME

        print(json.dumps(BY_NAME[options.file], indent=2))
        return 0
    from pytest_haulwork.cli import generate, run
    from pytest_haulwork.cli.selection import open_session

    with closing(open_session(options.plugin, live=options.command == "run")) as session:
        if options.command == "new":
            from pytest_haulwork.cli.new import new_command

            return new_command(session, options)
        if options.command == "shell":
            from pytest_haulwork.cli.shell import shell_command

            return shell_command(session, options)
        commands = {  # each imports what it needs only when it is called
            "init": generate.init_command,
            "infer": generate.infer_command,
            "odcs": generate.odcs_command,
            "pact": generate.pact_command,
            "deploy": run.deploy_command,
            "run": run.run_command,
        }
        return commands[options.command](session, options)
