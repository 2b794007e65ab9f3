"""What the task's table keeps unique."""

from pytest_haulwork.actions.context import ActionContext

_UNIQUE_KEYS = """SELECT i.relname::text, array_agg(attname::text ORDER BY attnum)
    FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_class t ON t.oid = indrelid
    JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey[:indnkeyatts - 1])
    WHERE t.relnamespace = to_regnamespace(quote_ident(%s)) AND t.relname = %s
        AND indisunique AND indpred IS NULL AND indexprs IS NULL
    GROUP BY i.relname"""


def unique_keys(context: ActionContext) -> dict[str, list[str]]:
    """The columns of each constraint or index that holds for all rows, by its name."""
    task = context.task
    return dict(context.store.database().execute(_UNIQUE_KEYS, (task.schema, task.table)).fetchall())
