"""Projects whose tasks meet each other, for us and for dbt."""

import random
import subprocess

from benchmarks.projects import DDL, actions, fakes, project, write

ROWS = [{"id": 1, "amount": 10}, {"id": 2, "amount": 20}]
SMALL_DDL = "CREATE TABLE {{target_schema}}.{{target_table}} (id int PRIMARY KEY, amount int);"
HISTORY_DDL = """CREATE TABLE {{target_schema}}.{{target_table}} (
    id int, amount int, dwh_effective_current boolean, dwh_effective_from timestamp, dwh_effective_to timestamp,
    dwh_reason_start text, dwh_reason_end text, dwh_hash_pk text, dwh_hash_data text,
    dwh_worker_start int, dwh_worker_end int);
CREATE TABLE {{target_schema}}.{{target_table}}_now (id int, amount int, dwh_hash_pk text, dwh_hash_data text);
"""


def task_folder(folder, number):
    return folder / f"routes/bench/public/items_{number}"


def task_id(number):
    return f"bench.public.items_{number}"


def rest_tasks(folder, api, count, *, keys=False, depends=False, commits=False):
    """Each task may have a foreign key to the one before, depend on it, or run SQL that commits."""
    project(folder, api, actions("/items/0"), tasks=count, ddl=True, test=None if depends else fakes(1))
    for number in range(count):
        task = task_folder(folder, number)
        definition = actions("/items/0")
        if keys and number:
            column = "id" if depends else "parent"
            key = f"ADD parent bigint, ADD FOREIGN KEY ({column}) REFERENCES items_{number - 1} (id)"
            write(task / "ver/001.sql", f"{DDL}ALTER TABLE items_{number} {key};")
        if depends and number:
            definition["depends"] = [task_id(number - 1)]
        if commits:
            definition["actions"].append({"do": "runsql", "file": "tidy.sql"})
            write(task / "tidy.sql", f"UPDATE items_{number} SET name = trim(name); COMMIT;")
        write(task / "haulwork.yaml", definition)
    return folder


def sql_chain(folder, count, *, shadow=False, fed=False):
    """Each task adds 1 to the two rows of the one before: those that `setup` inserts or, if `fed`, that it left."""
    write(folder / "pytest.ini", "[pytest]\n")
    write(folder / "routes/bench/route.yaml", {"name": "Bench", "runner": "haulwork"})
    first = task_folder(folder, 0)
    write(first / "haulwork.yaml", {"actions": [{"do": "runsql", "file": "fill.sql"}] if fed else []})
    write(first / "fill.sql", "INSERT INTO items_0 VALUES (1, 10), (2, 20)")
    write(first / "ver/001.sql", SMALL_DDL)
    for number in range(1, count + 1):
        task = task_folder(folder, number)
        query = f"SELECT id, amount + 1 AS amount FROM items_{number - 1}"
        action = {"do": "shadow", "input": "load.sql"} if shadow else {"do": "runsql", "file": "load.sql"}
        write(task / "haulwork.yaml", {"depends": [task_id(number - 1)], "actions": [action]})
        write(task / "load.sql", query if shadow else f"DELETE FROM items_{number}; INSERT INTO items_{number} {query}")
        if not shadow:
            write(task / "ver/001.sql", SMALL_DDL)
        write(task / "rows.sql", f"INSERT INTO items_{number - 1} VALUES (1, 10), (2, 20)")
        stage = {"given": [task_id(number - 1)]} if fed else {"setup": ["rows.sql"]}
        rows = [row | {"amount": row["amount"] + (number if fed else 1)} for row in ROWS]
        write(task / "haulwork.test.yaml", {"scenarios": {"adds": {**stage, "expect": {"rows": rows}}}})
    return folder


def wide_mart(folder, api, count):
    """One task that is given all the others."""
    rest_tasks(folder, api, count)
    task = task_folder(folder, "all")
    parents = [task_id(number) for number in range(count)]
    write(task / "haulwork.yaml", {"depends": parents, "actions": [{"do": "shadow", "input": "load.sql"}]})
    write(task / "load.sql", " UNION ALL ".join(f"SELECT id FROM items_{number}" for number in range(count)))
    write(task / "haulwork.test.yaml", {"scenarios": {"all": {"given": parents, "expect": {"row_count": count}}}})
    return folder


def _mart_inputs(count):
    """For each mart, three of the sources and two earlier marts. The marts are numbered after the sources."""
    chance = random.Random(0)
    for mart in range(count, 2 * count):
        yield mart, chance.sample(range(count), 3) + chance.sample(range(count, mart), min(2, mart - count))


def _mart_query(tables):
    first, *others = tables
    joins = " ".join(f"LEFT JOIN {table} USING (id)" for table in others)
    return f"SELECT id, t.name FROM {first} t {joins}"


def star(folder, api, count):
    """As many `shadow` marts as sources."""
    rest_tasks(folder, api, count)
    for mart, inputs in _mart_inputs(count):
        task = task_folder(folder, mart)
        definition = {"depends": list(map(task_id, inputs)), "actions": [{"do": "shadow", "input": "load.sql"}]}
        write(task / "haulwork.yaml", definition)
        write(task / "load.sql", _mart_query([f"items_{number}" for number in inputs]))
        write(task / "haulwork.test.yaml", {"contract": {"min_rows": 1}})
    return folder


# The DDL, the action and its SQL, for tasks that change what ver/ has made.
REBUILDS = {
    "refresh": ("CREATE MATERIALIZED VIEW {} AS SELECT 1 AS id", "runsql", "REFRESH MATERIALIZED VIEW {}"),
    "view": ("CREATE VIEW {} AS SELECT 1 AS id", "runsql", "CREATE OR REPLACE VIEW {} AS SELECT 2 AS id"),
    "shadow": ("CREATE TABLE {} (id int)", "shadow", "SELECT 1 AS id"),
}


def rebuilding_tasks(folder, count, way):
    """Each has two scenarios, so the first must be undone."""
    write(folder / "pytest.ini", "[pytest]\n")
    write(folder / "routes/bench/route.yaml", {"name": "Bench", "runner": "haulwork"})
    ddl, action, sql = REBUILDS[way]
    scenario = {"expect": {"row_count": 1}}
    for number in range(count):
        task = task_folder(folder, number)
        write(task / "haulwork.yaml", {"actions": [{"do": action, "input" if way == "shadow" else "file": "load.sql"}]})
        write(task / "ver/001.sql", ddl.format(f"items_{number}"))
        write(task / "load.sql", sql.format(f"items_{number}"))
        write(task / "haulwork.test.yaml", {"scenarios": {"first": scenario, "second": scenario}})
    return folder


def history(folder, count):
    """Half of the rows change."""
    write(folder / "pytest.ini", "[pytest]\n")
    write(folder / "routes/bench/route.yaml", {"name": "Bench"})
    task = task_folder(folder, 0)
    keep = {"do": "history", "curr": "items_0_now", "key_columns": ["id"], "data_columns": ["amount"]}
    write(task / "haulwork.yaml", {"actions": [keep]})
    write(task / "ver/001.sql", HISTORY_DDL)
    series = f"FROM generate_series(1, {count}) n"
    write(
        task / "rows.sql",
        "INSERT INTO items_0 (id, amount, dwh_effective_current, dwh_effective_from, dwh_hash_pk, dwh_hash_data) "
        f"SELECT n, 0, true, '2026-01-01', n, 0 {series};"
        f"INSERT INTO items_0_now SELECT n, n % 2, n, n % 2 {series}",
    )
    scenario = {"setup": ["rows.sql"], "expect": {"row_count": count * 3 // 2}}
    write(task / "haulwork.test.yaml", {"scenarios": {"night": scenario}})
    return folder


def committed(folder):
    """Makes the project as it is the base of what is written next."""
    git = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    for command in ("init -qb main", "add -A", "commit -qm Base", "checkout -qb change"):
        subprocess.run([*git, *command.split()], cwd=folder, check=True)
    return folder


def _dbt_project(folder, socket_folder):
    write(
        folder / "dbt_project.yml",
        {"name": "bench", "profile": "bench", "flags": {"send_anonymous_usage_stats": False}},
    )
    output = {"type": "postgres", "host": socket_folder, "port": 5432, "user": "haulwork", "password": "unused"}
    output |= {"dbname": "postgres", "schema": "dbt", "threads": 2}
    write(folder / "profiles.yml", {"bench": {"target": "test", "outputs": {"test": output}}})


def dbt_star(folder, socket_folder, count):
    """The models of `star`. A source is a query of one row, so dbt is spared the requests and the loads."""
    _dbt_project(folder, socket_folder)
    table = "{{ config(materialized='table') }}"
    for number in range(count):
        write(folder / f"models/items_{number}.sql", f"{table} SELECT 0 AS id, 'Item 0' AS name")
    for mart, inputs in _mart_inputs(count):
        query = _mart_query([f"{{{{ ref('items_{number}') }}}}" for number in inputs])
        write(folder / f"models/items_{mart}.sql", f"{table} {query}")
    return folder


def dbt_chain(folder, socket_folder, count):
    """The models of `sql_chain`, each with a unit test."""
    _dbt_project(folder, socket_folder)
    write(folder / "models/items_0.sql", "{{ config(materialized='table') }} SELECT 1 AS id, 10 AS amount")
    tests = []
    for number in range(1, count + 1):
        parent = f"ref('items_{number - 1}')"
        query = f"SELECT id, amount + 1 AS amount FROM {{{{ {parent} }}}}"
        write(folder / f"models/items_{number}.sql", f"{{{{ config(materialized='table') }}}} {query}")
        expected = [row | {"amount": row["amount"] + 1} for row in ROWS]
        given = [{"input": parent, "rows": ROWS}]
        tests.append(
            {"name": f"adds_{number}", "model": f"items_{number}", "given": given, "expect": {"rows": expected}}
        )
    write(folder / "models/tests.yml", {"unit_tests": tests})
    return folder
