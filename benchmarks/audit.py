"""Auditing a large table, against `datacontract test` with the same ODCS contract."""

import subprocess
from urllib.parse import parse_qs, urlsplit

import yaml

from benchmarks import peers
from benchmarks.harness import Job, environment, ours
from benchmarks.projects import DDL, actions, project

HEADER = peers.HEADER
CONTRACT = {
    "min_rows": 1000,
    "not_null": ["name", "price", "opened"],
    "unique": ["name"],
    "accepted_values": {"note": ["new", "used", "lost"]},
}
FILL = """INSERT INTO {table}
    SELECT n, 'item ' || n, n % 2 = 0, n % 1000 / 4.0, date '2026-01-01' + n % 300,
        (ARRAY['new', 'used', NULL])[n % 3 + 1], jsonb_build_object('zip', n % 99999), '["a"]'
    FROM generate_series(1, {rows}) AS n"""


def audit(bench, rows):
    """Our time includes starting the private server that builds the expected table."""
    folder = project(bench.new_folder(), bench.api, actions("/items"), ddl=True, test={"contract": CONTRACT})
    (task,) = (path.parent for path in folder.glob("routes/*/*/*/haulwork.yaml"))
    schema = task.parent.name
    table = f"{schema}.{task.name}"
    bench.sql(f"CREATE SCHEMA IF NOT EXISTS {schema}; DROP TABLE IF EXISTS {table}")
    bench.sql(DDL.replace("{{target_schema}}", schema).replace("{{target_table}}", task.name))
    bench.sql(FILL.format(table=table, rows=rows))
    bench.sql(f"VACUUM ANALYZE {table}")

    printing = [environment("haulwork") / "haulwork", "odcs", "routes"]
    contract = subprocess.run(printing, cwd=folder, capture_output=True, text=True, check=True).stdout
    (host,) = parse_qs(urlsplit(bench.database).query)["host"]
    server = {"server": "bench", "type": "postgres", "host": host, "port": 5432, "database": "postgres"}
    (task / "items.odcs.yaml").write_text(contract + yaml.safe_dump({"servers": [server | {"schema": schema}]}))
    (task / "haulwork.test.yaml").write_text("contract: {odcs: items.odcs.yaml}")

    login = {"DATACONTRACT_POSTGRES_USERNAME": "haulwork", "DATACONTRACT_POSTGRES_PASSWORD": "unused"}
    command = [environment("datacontract") / "datacontract", "test", "items.odcs.yaml"]
    peer = Job(command, task, says="is valid", env=login | {"DO_NOT_TRACK": "1"})
    return "datacontract-cli", ours(folder, f"--haulwork-audit={bench.database}", rows=rows), peer


WORK = {
    "Audit of 1,000,000 rows": lambda bench: audit(bench, 1_000_000),
    "Audit of 10,000,000 rows": lambda bench: audit(bench, 10_000_000),
}


def row(bench, name):
    return peers.compared(bench, name, WORK[name])
