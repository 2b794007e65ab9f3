"""Parts for the tests of the commands that work on a real database."""

from string import ascii_lowercase

ITEMS = "shop.public.items"
WAITING = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
TABLES = """SELECT schemaname || '.' || tablename FROM pg_tables
    WHERE schemaname NOT IN ('pg_catalog', 'information_schema', '_haulwork')"""
COLUMNS = "SELECT column_name::text FROM information_schema.columns WHERE table_name = 'items'"
LINES = "SELECT file, how FROM _haulwork.ledger"


def project_files(*texts):
    """The project's own ver/ files, named a.sql, b.sql and so on."""
    names = [f"{letter}.sql" for letter in ascii_lowercase[: len(texts)]]
    files = {f"/ver/{name}": text for name, text in zip(names, texts, strict=True)}
    return files | {"/ver/changes.yaml": {"alias": "shop", "files": [{"file": name} for name in names]}}


def other_task(task_id, *texts, **keys):
    """A task that loads nothing, with these ver/ files."""
    folder = "/routes/" + task_id.replace(".", "/")
    files = {f"{folder}/ver/{number:03}.sql": text for number, text in enumerate(texts, 1)}
    definition = {"actions": [{"do": "runsql", "file": "q.sql"}], **keys}
    return files | {f"{folder}/haulwork.yaml": definition, f"{folder}/q.sql": "SELECT 1"}


def ends(result, status, *texts):
    """Check what a command gave."""
    assert (result[0], [text for text in texts if text not in result[1]]) == (status, []), result[1]
    assert "unexpected " not in result[1], result[1]
    return result[1]


def firsts(rows):
    return [row[0] for row in rows]
