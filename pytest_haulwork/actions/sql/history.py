"""The history action: close the versions of rows that have gone or changed, and add the new ones."""

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core.findings import DataFault, Position, counted
from pytest_haulwork.core.masking import show_value
from pytest_haulwork.database.catalog.snapshot import describe_table
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.definitions.actions import History
from pytest_haulwork.definitions.sqlnames import WrittenName
from pytest_haulwork.rules.codes import rule

_NO_WORKER = 0  # dapu writes its worker's number, which starts at 1
_SAME_KEY = "today.dwh_hash_pk = kept.dwh_hash_pk"

_Line = str | tuple[str, Position]


def run_history(context: ActionContext, action: History) -> None:
    """Check today's table, and then bring the versions in the task's table up to date with it."""
    assert action.today
    database = context.store.database()
    _check_hashes(context, action.today)
    _check_keys_differ(context, action, action.today)
    _check_room_for_versions(context, action)
    moment = database.execute("SELECT quote_literal(clock_timestamp())").fetchall()[0][0]
    database.run(_versions_script(action, action.today, quoted_table(context.task), moment))


def _check_hashes(context: ActionContext, today: WrittenName) -> None:
    query = f"SELECT count(*) - count(dwh_hash_pk), count(*) - count(dwh_hash_data) FROM {today.text}"
    (cursor,) = context.store.database().run(Script.at(today.where, query))
    ((without_key, without_data),) = cursor.fetchall()
    if without_key:
        message = f"dwh_hash_pk is NULL in {counted(without_key, 'row')} of {today.text}, which each run adds again"
        remedy = "fill it in an earlier action, as with md5(ROW(id)::text)"
        context.report(rule("null-key", today.where, message, remedy))
    if without_data:
        message = f"dwh_hash_data is NULL in {counted(without_data, 'row')} of {today.text}, so changes there go unseen"
        remedy = "use a hash that is never NULL, such as md5(ROW(a, b)::text)"
        context.report(rule("history-gap", today.where, message, remedy))


def _check_keys_differ(context: ActionContext, action: History, today: WrittenName) -> None:
    shown = ", ".join(f"min({key.text}::text)" for key in action.keys) or "dwh_hash_pk"
    query = f"SELECT count(*) OVER (), count(*), {shown} FROM {today.text} WHERE dwh_hash_pk IS NOT NULL"
    query += " GROUP BY dwh_hash_pk HAVING count(*) > 1 ORDER BY dwh_hash_pk LIMIT 1"
    database = context.store.database()
    (cursor,) = database.run(Script.at(today.where, query))
    for keys, rows, *values in cursor.fetchall():
        names = [key.name for key in action.keys] or ["dwh_hash_pk"]
        key = ", ".join(f"{name} = {show_value(value, name)}" for name, value in zip(names, values, strict=True))
        message = f"{rows:,} rows of {today.text} share a dwh_hash_pk, so each would be a current version"
        details = [f"one has {key}"]
        if keys > 1:
            details.append(f"and the same for {counted(keys - 1, 'more key')}")
        remedy = f"keep one row for each key in {today.text}, or hash every key column into dwh_hash_pk"
        try:
            context.report_data_finding(rule("key-collision", today.where, message, remedy, *details))
        except DataFault as fault:
            fault.tables_read = _tables_behind(context, today)
            raise


def _tables_behind(context: ActionContext, today: WrittenName) -> set[int]:
    """Return the OIDs of today's table and of those of `depends`, whose rows may be made up."""
    project = context.files.project
    names = [quoted_table(project.files(task_id).task) for task_id in project.depends(context.task.id)]
    query = "SELECT to_regclass(name)::oid FROM unnest(%s::text[]) name WHERE to_regclass(name) IS NOT NULL"
    return {oid for (oid,) in context.store.database().execute(query, ([today.text, *names],))}


def _check_room_for_versions(context: ActionContext, action: History) -> None:
    same_in_each_version = {"dwh_hash_pk", *(column.name for column in action.keys)}
    table = describe_table(context.store.database().connection, context.task.schema, context.task.table)
    for key in table.unique_keys if table else ():
        if same_in_each_version.issuperset(key.columns):
            columns = ", ".join(key.columns)
            message = f"{key.name} ({columns}) allows one version of a row, so the first change would fail"
            remedy = "in a new ver/ file, add dwh_effective_from to it, or make it an index WHERE dwh_effective_current"
            context.report(rule("history-gap", action.where, message, remedy))


def _versions_script(action: History, today: WrittenName, table: str, moment: str) -> Script:
    """Return the action's statements, in which `kept` is the task's table.

    A line with a name from the definition is blamed on that name's line, and any other on the action.
    """

    def close(reason: str) -> str:
        ending = f"dwh_effective_to = {moment}, dwh_reason_end = '{reason}', dwh_worker_end = {_NO_WORKER}"
        return f"UPDATE {table} kept SET dwh_effective_current = false, {ending}"

    from_today = (f"FROM {today.text} today", today.where)
    close_gone: list[_Line] = [
        close("D"),
        "WHERE kept.dwh_effective_current AND NOT EXISTS (SELECT",
        from_today,
        f"WHERE {_SAME_KEY});",
    ]
    close_changed: list[_Line] = [
        close("U"),
        from_today,
        f"WHERE kept.dwh_effective_current AND kept.dwh_effective_from < {moment}",
        f"AND {_SAME_KEY} AND today.dwh_hash_data <> kept.dwh_hash_data;",
    ]
    insert: list[_Line] = [
        f"INSERT INTO {table} (",
        *((f"{column.text},", column.where) for column in action.columns),
        "dwh_hash_pk, dwh_hash_data,",
        "dwh_effective_current, dwh_effective_from, dwh_reason_start, dwh_worker_start) SELECT",
        *((f"today.{column.text},", column.where) for column in action.columns),
        f"today.dwh_hash_pk, today.dwh_hash_data, true, {moment}, 'I', {_NO_WORKER}",
        from_today,
        f"WHERE NOT EXISTS (SELECT FROM {table} kept WHERE kept.dwh_effective_current AND {_SAME_KEY});",
    ]
    # In dapu's order. The second insert adds the new versions of the changed rows.
    lines = [*close_gone, *insert, *close_changed, *insert]
    blamed = [(line, action.where) if isinstance(line, str) else line for line in lines]
    text = "\n".join(sql.replace("\n", " ") for sql, _ in blamed)
    return Script(action.where.file, text, tuple(where.line for _, where in blamed))
