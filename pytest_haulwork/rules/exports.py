"""Rules for an export's query. dapu stores its columns by position, and takes the last row's time as its watermark."""

from collections.abc import Iterator, Sequence

from pytest_haulwork.core.findings import Fault, Finding, Position, counted, suggest
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.analysis.exportquery import WATERMARK, ExportQuery, Order
from pytest_haulwork.rules.codes import rule

ORDER_MATTERS = (
    "dapu starts its next read at the last row's time (the watermark), so it would skip rows that it has not stored"
)


def check_query(export: Export) -> Iterator[Finding]:
    """Yield the faults that the text of an export's query shows, without its source database."""
    if export.query is None or not export.columns:
        return
    try:
        query = ExportQuery(export)
    except Fault:  # the rules about SQL files report it
        return
    misfits = list(check_columns(export, [item.name for item in query.selected], query.where)) if query.selected else []
    yield from misfits
    if not export.is_incremental:
        return
    if not query.uses_watermark:
        message = (
            f"the query never uses {WATERMARK}, so with 3,000 rows or more dapu would read the same rows without end"
        )
        remedy = f"add WHERE {export.time_column or 'changed_at'} >= '{WATERMARK}', or remove `changedetection`"
        yield rule("export-query", query.where, message, remedy)
    if not misfits:
        yield from _check_order(export, query)
    if query.limit and query.skips_watermark:
        message = "dapu would lose the rows beyond this limit that have the same time as the last row before it"
        remedy = "compare with >= and not >, or fetch the rows WITH TIES"
        yield rule("dapu-export", query.limit[1], message, remedy)


def check_columns(export: Export, names: Sequence[str | None], where: Position) -> Iterator[Finding]:
    """Yield a finding if the query's columns do not line up with `cols`. A column without a name is None."""
    listed = [column.name.lower() for column in export.columns]
    names = [name and name.lower() for name in names]
    if len(names) == len(listed) < export.width:
        yield _no_time_column(export)
    elif len(names) != export.width:
        effect = "refuse every row and report success" if len(names) < len(listed) else "drop the last ones"
        message = (
            f"the query gives {counted(len(names), 'column')} for the {len(listed)} in `cols`, so dapu would {effect}"
        )
        details = [f"query: {', '.join(name or '?' for name in names)}", f"cols: {', '.join(listed)}"]
        yield rule("export-query", where, message, "give the query one column for each of `cols`, in order", *details)
        return
    for index, (name, wanted) in enumerate(zip(names, listed, strict=False)):
        if name != wanted and name in listed and names[listed.index(name)] != name:
            message = f"the query's column {index + 1} is `{name}`, which dapu would store in `{wanted}`"
            remedy = f"put `cols` and the query in the same order; if it is meant, write `AS {wanted}`"
            yield rule("export-query", where, message, remedy)
            return


def _no_time_column(export: Export) -> Finding:
    effect = "and the query has no further column, so dapu would never keep a watermark"
    names = [column.text for column in export.columns]
    remedy = "name one of `cols` in `ts_col`, or add the time as the query's last column"
    if export.time_column is None:
        return rule("export-query", export.source.at("changedetection"), f"there is no `ts_col`, {effect}", remedy)
    message = f"`ts_col: {export.time_column}` is not in `cols`, {effect}"
    return rule("export-query", export.source.at("ts_col"), message, suggest(export.time_column, names, remedy))


def _check_order(export: Export, query: ExportQuery) -> Iterator[Finding]:
    time = export.time_column or "the time of the last change"
    order = query.order
    remedy = f"end the query with ORDER BY {time}"
    if order is None and not query.may_order_inside:
        yield rule("export-query", query.where, f"the query has no ORDER BY: {ORDER_MATTERS}", remedy)
    elif order and (order.is_descending or _is_by_another_column(export, query, order)):
        yield rule("export-query", order.where, f"the rows do not come oldest first by {time}: {ORDER_MATTERS}", remedy)


def _is_by_another_column(export: Export, query: ExportQuery, order: Order) -> bool:
    item = order.item
    if item.code.isdigit():
        return int(item.code) != export.time_index + 1
    if item.column is None or query.selected is None:  # only the rows can tell
        return False
    time = query.selected[export.time_index]
    if item.column in (time.name, time.column, (export.time_column or "").lower()):
        return False
    return item.column not in time.code  # a cast keeps the order
