"""PostgreSQL's errors as findings."""

import re

import psycopg

from pytest_haulwork.core.findings import DataFault, Fault, Position, SetupFault
from pytest_haulwork.core.masking import excerpt

_DATA_CLASSES = ("21", "22", "23", "44", "54", "P0")  # SQLSTATE classes that depend on the rows
UNDEFINED = ("3F000", "42P01", "42703", "42883", "42704")  # a schema, a table, a column, a function, anything else
_SHUTDOWNS = ("08", "57P")
_CUTS_VALUES_SHORT = ("23502", "23514")  # "Failing row contains …", which would defeat masking
_QUOTED_NAME = re.compile(r'["«»]\s?(.+?)\s?["»«]')
# The innermost function comes first. A DO block has no brackets after its name.
_FUNCTION = re.compile(r'^(?:PL/pgSQL function ([^(\n]+)\(|SQL function "([^"]+)")', re.MULTILINE)
IN_FUNCTION = "It fails inside the function "
_REMEDIES = {
    "0A000": "where a view is in the way, drop it first and create it again afterwards; else write it another way",
    "21": "make the query give one row there",
    "22": "convert or leave out that value, or change the column's type",
    "23502": "give that column a value, or allow NULL in it",
    "23503": "load the parent row first, or keep it while it has children",
    "23505": "delete the old rows first, or merge with ON CONFLICT",
    "23": "leave out those rows, or change the constraint in a new ver/ file",
    "25001": "a file runs as one transaction: do this without that statement, such as without CONCURRENTLY",
    "25006": "make it a query that changes nothing",
    "2BP01": "drop what depends on it first, and create that again afterwards",
    "2D000": "a file runs as one transaction: commit between its statements, not inside one",
    "3F000": "create the schema in a ver/ file, or correct the name",
    "42501": "grant that right to the user that runs this file",
    "42601": "correct the syntax",
    "42703": "add the column in a new ver/ file, or correct the name",
    "42704": "create it, or its extension, in a ver/ file; or correct the name",
    "42804": "cast the value, or change the column's type",
    "42883": "create it, or its extension, in a ver/ file; or correct the name or the arguments' types",
    "42P01": "create the table in a ver/ file, or correct the name",
    "42P06": "remove the statement, or write IF NOT EXISTS",
    "42P07": "give it another name",
    "42710": "give it another name",
    "55P03": "another session holds a lock on it: try again when that has ended",
}


def fault_from(error: psycopg.Error, where: Position, lead: str, remedy: str, *details: str) -> Fault:
    """`remedy` is used where the error is the file's or the data's fault, and PostgreSQL has no hint."""
    sqlstate = error.sqlstate or ""
    if is_lost_connection(error):
        message = f"the connection to PostgreSQL was lost: {reason_of(error)}"
        return SetupFault(where, message, "check that the server runs and has memory and disk left; then run again")
    if sqlstate == "57014":
        remedy = "make it faster, or allow more time: in tests and audits, with `haulwork_sql_timeout`"
    if error.diag.message_detail and sqlstate not in _CUTS_VALUES_SHORT:
        details = (*details, excerpt(error.diag.message_detail, 300))
    if function := _FUNCTION.search(error.diag.context or ""):
        details = (*details, f"{IN_FUNCTION}{function[1] or function[2]}")
    message = f"{lead}: {reason_of(error)}"
    kind = DataFault if is_about_data(error) else Fault
    fault = kind(where, message, error.diag.message_hint or remedy, *details)
    fault.sqlstate = sqlstate
    if sqlstate in UNDEFINED:
        fault.missing = name_in(error)
    return fault


def unplaced_fault(error: Exception, where: Position) -> Fault:
    """For an error that no SQL file has met, but a plugin's statement or one of ours."""
    if not isinstance(error, psycopg.Error):
        return SetupFault(where, f"unexpected {type(error).__name__}: {excerpt(str(error))}")
    return fault_from(error, where, "PostgreSQL refuses this", remedy_for(error))


def remedy_for(error: psycopg.Error) -> str:
    """What usually cures this error in a user's file."""
    sqlstate = error.sqlstate or ""
    return _REMEDIES.get(sqlstate) or _REMEDIES.get(sqlstate[:2], "change the statement as PostgreSQL says")


def is_lost_connection(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(_SHUTDOWNS)


def is_about_data(error: psycopg.Error) -> bool:
    """An error with a position is about the statement's own text."""
    return (error.sqlstate or "").startswith(_DATA_CLASSES) and not error.diag.statement_position


def reason_of(error: psycopg.Error) -> str:
    return excerpt(error.diag.message_primary or " ".join(str(error).split()), 300)


def name_in(error: psycopg.Error) -> str:
    """The first name that the message quotes, in any of the server's languages; else empty."""
    found = _QUOTED_NAME.search(error.diag.message_primary or "")
    return found[1] if found else ""
