"""Tasks written once and given to dapu, to `haulwork run` and to the plugin.

A start of any of them costs far more than a task does, so each gets a whole table of cases as one project.
"""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import yaml

from pytest_haulwork.checks.dapu.driver.messages import Deploy, HttpReply, JobInputs
from pytest_haulwork.checks.dapu.process import DapuProcess
from pytest_haulwork.checks.dapu.projectcopy import profile_of
from pytest_haulwork.rules.dapu.meta import DAPU_ROLES

VARIABLES = {"TOKEN": "s3cret-token", "LOGIN": "mari", "lower_name": "lower-value"}
DEFAULT_COLUMNS = "id int, v text"
INDEX = {"file": "unprocessed_files.json", "file_is_index": True}

_TIMESTAMP = "tag:yaml.org,2002:timestamp"
_HAULWORK = "import sys; from pytest_haulwork.cli.main import main; sys.exit(main())"
_WORKBOOK = """
import io, json, sys, openpyxl
book, file = openpyxl.Workbook(), io.BytesIO()
for row in json.loads(sys.argv[1]):
    book.active.append(row)
book.save(file)
sys.stdout.buffer.write(file.getvalue())
"""
_PLUGIN = """
from pytest_haulwork.actions.plugins import hookimpl

@hookimpl
def haulwork_action(name):
    return (lambda context, action: None) if name == "from_plugin" else None
"""


def task_id(name):
    return f"{name}.public.{name}"


def col(name, type="text", data=None, origin="data"):
    return {"name": name, "from": origin, "data": name if data is None else data, "type": type}


def repeat(*params):
    return {"repeat": [{"params": each} for each in params]}


def create_table(columns=DEFAULT_COLUMNS, key="id"):
    constraint = f", CONSTRAINT ak_{{{{target_table}}}}_4_uniq UNIQUE ({key})" if key else ""
    return f"CREATE TABLE {{{{target_schema}}}}.{{{{target_table}}}} ({columns}{constraint});\n"


class Unquoted(str):
    """A date or a timestamp that YAML gets exactly so, without quotes."""


@dataclass
class Reply:
    body: object  # bytes as they are, anything else as JSON
    status: int = 200
    content_type: str = "application/json"

    @property
    def data(self):
        return self.body if isinstance(self.body, bytes) else json.dumps(self.body, ensure_ascii=False).encode()


@dataclass
class Task:
    """A sound fetch and load of one row. A case names only what it changes."""

    alias: dict | None = field(default_factory=dict)  # None: there is no route.yaml
    source: dict = field(default_factory=dict)  # api_source
    fetch: dict | None = field(default_factory=dict)  # None: there is no restapi action
    load: dict | None = field(default_factory=dict)  # None: there is no json action
    then: list = field(default_factory=list)  # further actions
    top: dict = field(default_factory=dict)
    ddl: str | None = field(default_factory=create_table)
    files: dict = field(default_factory=dict)  # by path from the task's folder; a Path makes a link
    replies: list = field(default_factory=lambda: [Reply([{"id": 1, "v": "a"}])])  # in turn; the last repeats
    faked: tuple = ("/items",)  # the paths that the plugin's fakes answer
    ignore: tuple = ()  # the rules that are switched off
    delay: float = 0  # seconds before each reply

    @property
    def actions(self):
        repeated = self.fetch is not None and {"repeat", "repeat_sql"} & set(self.fetch)
        file = {"file": "reply.json"}
        fetch = {"do": "restapi", "api_source": {"api": "api", "path": "/items"} | self.source}
        fetch |= {} if repeated else {"single_destination": file}
        load = {"do": "json", "origin": INDEX if repeated else file, "pkcols": ["id"]}
        load["cols"] = [col("id", "int"), col("v")]
        actions = []
        if self.fetch is not None:
            actions.append(fetch | self.fetch)
        if self.load is not None:
            actions.append(load | self.load)
        return actions + self.then


def one_value(value, type, column):
    """Two rows, of which the second has `value`: so a dropped row differs from a dropped file."""
    text = value if isinstance(value, bytes) else json.dumps(value).encode()
    return Task(
        load={"cols": [col("id", "int"), col("v", type)]},
        ddl=create_table(f"id int, v {column}"),
        replies=[Reply(b'[{"id": 1, "v": null}, {"id": 2, "v": %s}]' % text)],
    )


@dataclass
class Request:
    method: str
    target: str  # the path and query, as sent
    headers: dict  # names in lower case
    body: bytes
    arrived: float = field(default_factory=time.monotonic)

    def __str__(self):
        return f"{self.method} {self.target} {self.body.decode()}".strip()


@dataclass
class Run:
    """What a runner did with one task."""

    ending: str
    requests: list
    rows: list | None  # None: there is no table
    texts: list | None  # the rows as PostgreSQL writes them, which tells 1.0 from 1.00
    leftovers: list  # JSON files in the task's folder
    log: str = field(repr=False)  # of the whole project

    @property
    def sent(self):
        return [str(request) for request in self.requests]


@dataclass
class Verdict:
    """What the plugin said of one task."""

    status: str
    errors: list
    warnings: list
    output: str = field(repr=False)  # of the whole project


class Api(ThreadingHTTPServer):
    """Serves each case's replies under /<its name>, and keeps its requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.serve({})
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def serve(self, tasks):
        self.tasks = tasks
        self.requests = {name: [] for name in tasks}


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        name, slash, rest = self.path[1:].partition("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = self.server.requests[name]
        replies = self.server.tasks[name].replies
        reply = replies[min(len(seen), len(replies) - 1)]
        seen.append(Request(self.command, slash + rest, {k.lower(): v for k, v in self.headers.items()}, body))
        time.sleep(self.server.tasks[name].delay)
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.data)))
        self.end_headers()
        self.wfile.write(reply.data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *args):
        pass


class _RealWorld:
    """Sends dapu's requests on to the lab's server, as they are."""

    def __init__(self, variables):
        self._variables = variables
        self.errors = []

    def start_job(self, task_id):
        return JobInputs(variables=self._variables)

    def answer(self, request):
        url = urlsplit(request.url)
        assert url.hostname == "127.0.0.1"
        with closing(HTTPConnection(url.netloc)) as connection:
            body = None if request.body is None else request.body.encode("latin-1")
            connection.request(
                request.method, request.url.partition(url.netloc)[2].split("#")[0], body, request.headers
            )
            reply = connection.getresponse()
            return HttpReply(reply.status, reply.getheaders(), reply.read().decode("latin-1"))

    def end_job(self, job):
        self.errors += job.errors


class Lab:
    """Each task is `<name>.public.<name>`.

    Give `dapu` the same `project` and `database` again for a second night, with the tasks as they then are.
    `files` are the project's own, by path from its root.
    """

    def __init__(self, dapu, settings, api, folder):
        self._dapu = dapu
        self._settings = settings
        self._api = api
        self._folder = folder
        self._numbers = itertools.count(1)
        self._variables = VARIABLES | {"API": api.url}
        with self.connect("postgres") as connection:
            for role in DAPU_ROLES:
                connection.execute(f"CREATE ROLE {role}")

    def new_project(self):
        return self._folder / f"project_{next(self._numbers)}"

    def new_database(self):
        name = f"haulwork_lab_{next(self._numbers)}"
        with self.connect("postgres") as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return name

    def connect(self, database):
        return psycopg.connect(autocommit=True, **self._settings | {"dbname": database})

    def url(self, database):
        return "postgresql://{user}@/{0}?host={host}&port={port}".format(database, **self._settings)

    def dapu(self, tasks, project=None, database=None, files=None):
        project = self._write(tasks, project, files)
        database = database or self.new_database()
        profile = profile_of(self._settings["host"], self._settings["port"], self._settings["user"], "", database)
        _write_files(project, {"conf/sql.yaml": {"target": profile}})
        world = _RealWorld(self._variables)
        with closing(DapuProcess(self._dapu, self._folder, {})) as dapu:
            dapu.open_project(project, [str(project)], job_seconds=120)
            deployed = dapu.deploy(Deploy())
            endings = dict.fromkeys(map(task_id, tasks), "dapu stopped")
            if not deployed.stop:
                endings = dapu.night(world).endings
        log = [deployed.stop, *(line for lines in deployed.errors.values() for line in lines), *world.errors]
        return self._runs(tasks, project, database, endings, "\n".join(log))

    def workbook(self, *rows):
        """The bytes of a workbook with these rows, written by the library that dapu reads it with."""
        command = [self._dapu.python, "-c", _WORKBOOK, json.dumps(rows)]
        done = subprocess.run(command, capture_output=True)
        assert done.returncode == 0, f"dapu's Python needs openpyxl: {done.stderr.decode()}"
        return done.stdout

    def haulwork_run(self, tasks, project=None, database=None, files=None):
        project = self._write(tasks, project, files)
        database = database or self.new_database()
        done = self._run(project, sys.executable, "-c", _HAULWORK, "run", "routes", "--db", self.url(database))
        totals = done.stdout.splitlines()[-len(tasks) - 1 : -1]  # the last line is the verdict
        assert len(totals) == len(tasks), done.stderr
        endings = {}
        for line in totals:
            status = line.partition(" s  ")[2]
            endings[line.split()[0]] = "success" if status.startswith("ok") else "failure"
        return self._runs(tasks, project, database, endings, done.stderr)

    def plugin(self, tasks, *options, project=None, files=None):
        project = self._write(tasks, project, files)
        _write_files(project, {"conftest.py": _PLUGIN, "pytest.ini": "[pytest]\n"})
        options += ("-p", "no:randomly", "-p", "no:cacheprovider", "--haulwork-report=report.json")
        done = self._run(project, sys.executable, "-m", "pytest", "routes", *options)
        assert done.returncode in (0, 1), done.stdout[-5000:] + done.stderr
        report = json.loads((project / "report.json").read_text("utf-8"))
        verdicts = {}
        for task in report["tasks"]:
            name = task["id"].split(".")[0]
            verdicts[name] = Verdict(task["status"], _found(task, "errors"), _found(task, "warnings"), done.stdout)
        return verdicts

    def _write(self, tasks, project, project_files):
        project = project or self.new_project()
        # dapu's first step fails unless the project has SQL of its own.
        changes = {"alias": "lab", "files": [{"file": "first.sql"}]}
        _write_files(project, {"ver/changes.yaml": changes, "ver/first.sql": "SELECT 1;\n"} | (project_files or {}))
        for name, task in tasks.items():
            files = {"haulwork.yaml": task.top | {"actions": task.actions}}
            if task.alias is not None:
                files["../../route.yaml"] = {"name": name, "api": {"url": f"{self._api.url}/{name}"} | task.alias}
            if task.ddl is not None:
                files["ver/001.sql"] = task.ddl
            _write_files(_task_folder(project, name), files | _scenario_files(task, self._variables) | task.files)
        self._api.serve(tasks)
        return project

    def _run(self, project, *command):
        # Not the whole environment: requests would go through any proxy.
        kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "HAULWORK_PG_BIN") if name in os.environ}
        env = kept | self._variables | {"TMPDIR": str(self._folder), "PYTHONUTF8": "1"}
        env["HAULWORK_DAPU_PYTHON"] = self._dapu.python
        return subprocess.run(command, cwd=project, env=env, capture_output=True, encoding="utf-8", timeout=300)

    def _runs(self, tasks, project, database, endings, log):
        with self.connect(database) as connection:
            return {
                name: Run(
                    endings.get(task_id(name), "not registered"),
                    self._api.requests[name],
                    _select(connection, "*", name),
                    _select(connection, "whole::text", name),
                    sorted(path.name for path in _task_folder(project, name).glob("*.json")),
                    log,
                )
                for name in tasks
            }


def _task_folder(project, name):
    return project / "routes" / name / "public" / name


def _scenario_files(task, variables):
    """The server's replies again, as the plugin's fakes."""
    bodies = {f"replies/{number}.txt": reply.data for number, reply in enumerate(task.replies)}
    replies = [
        {"status": reply.status, "headers": {"Content-Type": reply.content_type}, "file": file}
        for file, reply in zip(bodies, task.replies, strict=True)
    ]
    fakes = [{"path": path, "reply": replies} for path in task.faked] if task.fetch is not None else []
    tests = {"ignore": list(task.ignore), "scenarios": {"same": {"env": variables, "fakes": fakes}}}
    return bodies | {"haulwork.test.yaml": tests}


class _PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data):
        return True


_PlainDumper.add_representer(Unquoted, lambda dumper, text: dumper.represent_scalar(_TIMESTAMP, str(text)))


def _write_files(folder, files):
    for name, content in files.items():
        path = Path(os.path.normpath(folder / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            continue
        if isinstance(content, Path):
            path.symlink_to(content)
            continue
        if isinstance(content, dict):
            content = yaml.dump(content, Dumper=_PlainDumper, sort_keys=False, allow_unicode=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def _select(connection, what, table):
    try:
        return connection.execute(f'SELECT {what} FROM public."{table}" whole ORDER BY whole::text').fetchall()
    except psycopg.errors.UndefinedTable:
        return None


def _found(task, kind):
    """Each finding's first line, as pytest prints it."""
    findings = (finding for item in task["items"] for finding in item[kind])
    return [f"{each['message']} [{each['code']}]" if each["code"] else each["message"] for each in findings]
