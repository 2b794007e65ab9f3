"""What dapu keeps in the warehouse for itself, which a project's SQL may read and write."""

from collections.abc import Iterable

from pytest_haulwork.definitions.project import Conf, Project

# dapu grants rights to these when it first starts, so every warehouse of its has them.
DAPU_ROLES = ("tools_bitool", "human_developer")
SMALLINTS = range(-(2**15), 2**15)  # what it can keep as a priority, or as a ver/ number

_EXTENSIONS = ("pgcrypto", "hstore")
_OWN_FILES = ("v001_schema", "v002_registry", "v003_stopper", "v004_paused", "v005_route_weight", "v006_reg_disabled")
_EVERY_TABLE = "id serial, created_ts timestamptz NOT NULL DEFAULT clock_timestamp()"
_COLUMNS = {
    "version": "folder_alias varchar(100) NOT NULL, file_name varchar(200) NOT NULL, remarks text",
    "route": """
        code varchar(50) NOT NULL,
        name varchar(200) NOT NULL,
        type varchar(50) NOT NULL,
        alias varchar(50) NOT NULL DEFAULT '',
        disabled varchar(200) NOT NULL DEFAULT '',
        weight integer DEFAULT 10000""",
    "registry": """
        task_id varchar(200) NOT NULL,
        table_version smallint NOT NULL DEFAULT 0,
        needs_versioning boolean DEFAULT false,
        full_load integer DEFAULT 0,
        synced_until_ts timestamptz,
        synced_until_bigint bigint,
        last_start_ts timestamptz,
        last_end_ts timestamptz,
        keep_pause interval,
        priority_class smallint NOT NULL DEFAULT 5,
        run_morning boolean DEFAULT true,
        run_workhours boolean DEFAULT true,
        run_evening boolean DEFAULT true,
        actions jsonb,
        def_ts timestamptz DEFAULT current_timestamp,
        def_hash varchar(200),
        source_hash varchar(200),
        disabled varchar(200) NOT NULL DEFAULT ''""",
    "registry_batch": """
        task_id varchar(200) NOT NULL,
        batch_number integer NOT NULL,
        remote_hash varchar(200),
        remote_count integer,
        last_ts timestamptz""",
    "registry_depends": "task_id_master varchar(200) NOT NULL, task_id_slave varchar(200) NOT NULL",
    "reconf": "task_id varchar(200), task_option varchar(200), task_newvalue varchar(200)",
    "agenda": """
        task_id varchar(200) NOT NULL,
        status smallint NOT NULL DEFAULT 0,
        priority smallint NOT NULL DEFAULT 3,
        worker integer,
        last_start_ts timestamptz,
        last_end_ts timestamptz,
        failure_count smallint DEFAULT 0,
        commander varchar(200)""",
    "worker": "code varchar(100), end_ts timestamptz, count_done integer DEFAULT 0, count_fail integer DEFAULT 0",
    "worker_log": "worker integer, task_id varchar(200), flag varchar(50), content text",
    "stopper": "allowed_version integer NOT NULL, paused integer NOT NULL DEFAULT 0",
}
# How the name of a table's unique constraint ends, and its columns.
_UNIQUE = {
    "version": ("uniq", "folder_alias, file_name"),
    "route": ("code", "code"),
    "registry": ("task_id", "task_id"),
    "registry_batch": ("uniq", "task_id, batch_number"),
    "registry_depends": ("uniq", "task_id_master, task_id_slave"),
    "worker": ("uniq", "code"),
}


def meta_tables(project: Project) -> set[tuple[str, str]]:
    """Return the schema and name of each of dapu's own tables."""
    conf = project.conf
    return {(conf.schema.lower(), (conf.prefix + name).lower()) for name in _COLUMNS}


def meta_ddl(conf: Conf) -> str:
    """Return the SQL that leaves a database as dapu's first start does. The database's owner may run it.

    Comments, grants and the indexes that enforce nothing are left out.
    """
    statements = [f"CREATE EXTENSION IF NOT EXISTS {name} SCHEMA public" for name in _EXTENSIONS]
    statements.append(f"CREATE SCHEMA IF NOT EXISTS {conf.schema}")
    for name, columns in _COLUMNS.items():
        parts = [_EVERY_TABLE, columns, f"CONSTRAINT pk_{conf.prefix}{name} PRIMARY KEY (id)"]
        if name in _UNIQUE:
            ending, unique = _UNIQUE[name]
            parts.append(f"CONSTRAINT ak_{conf.prefix}{name}_4_{ending} UNIQUE ({unique})")
        statements.append(f"CREATE TABLE {conf.meta_table(name)} ({', '.join(parts)})")
    own_files = ", ".join(f"('dapu_core', '{name}.sql')" for name in _OWN_FILES)
    statements.append(f"INSERT INTO {conf.meta_table('version')} (folder_alias, file_name) VALUES {own_files}")
    statements.append(f"INSERT INTO {conf.meta_table('stopper')} (allowed_version) VALUES (2)")
    return ";\n".join(statements) + ";\n"


def registration_sql(conf: Conf, task_ids: Iterable[str]) -> str:
    """Return the SQL that registers tasks and their routes, as dapu does before it applies their first file."""
    quoted = ", ".join("'" + task_id.replace("'", "''") + "'" for task_id in task_ids)
    tasks = f"unnest(ARRAY[{quoted}]::text[]) AS task (id)"
    # The casts cut a name that is too long, which is its own task's fault and must not stop the others.
    route = "split_part(id, '.', 1)::varchar(50)"
    return (
        f"INSERT INTO {conf.meta_table('route')} (code, name, type) "
        f"SELECT DISTINCT {route}, {route}, 'sql' FROM {tasks} ON CONFLICT DO NOTHING;\n"
        f"INSERT INTO {conf.meta_table('registry')} (task_id) "
        f"SELECT id::varchar(200) FROM {tasks} ON CONFLICT DO NOTHING;\n"
    )
