"""Findings that the gate and the checks of each exchange word alike."""

from msgspec.structs import replace

from pytest_haulwork.contracts.schemas.openapi import OpenApi, Operation
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.ignoring import with_ignore_hint


def with_severity(finding: Finding, fetch: RestApi) -> Finding:
    """Return the finding as an error or a warning, as the action's `validation` says."""
    return replace(finding, warning=fetch.validation != "error")


def deprecated(where: Position, who_marks_what: str) -> Finding:
    """Return the warning that a schema has `deprecated: true` on something that the task uses."""
    finding = rule("deprecated", where, f"{who_marks_what} as deprecated", "move the task to what replaces it")
    return with_ignore_hint(finding, "if that can wait")


def moved_operation(api: OpenApi, operation: Operation, fetch: RestApi) -> Finding:
    """Return the finding for an `operation_id` whose operation has another path than the request."""
    path = f"/{fetch.request.path.value.lstrip('/')}"
    message = f"in {api.name}, `{operation.id}` is {operation}, but the request's path is {path}"
    remedy = "if the operation has moved, correct `path`; a prefix that the document lacks belongs in the alias's `url`"
    return with_severity(rule("unknown-operation", fetch.request.where, message, remedy), fetch)


def unchecked(
    where: Position, reason: object, remedy: str = "save the document and the files that it refers to in the project"
) -> Finding:
    """Return the warning that replies are not fully checked, and why."""
    return rule("unchecked", where, f"replies are not fully checked: {reason}", remedy)
