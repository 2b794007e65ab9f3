"""A new task from an operation of an OpenAPI document. No request for data is sent."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin

from pytest_haulwork import HaulworkError
from pytest_haulwork.contracts.schemas.definitioncheck import IMPLIED_HEADERS
from pytest_haulwork.contracts.schemas.documents import Documents, Unchecked, is_url
from pytest_haulwork.contracts.schemas.forms import type_of
from pytest_haulwork.contracts.schemas.openapi import OpenApi, Operation, Parameter
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Position, listing, suggest
from pytest_haulwork.core.masking import Secrets
from pytest_haulwork.core.sensitive import names_a_secret
from pytest_haulwork.definitions.expressions.reads import Steps
from pytest_haulwork.definitions.task import TEST_FILE
from pytest_haulwork.definitions.yamledit import as_written
from pytest_haulwork.generators.infer.evidence import Evidence, RowLevel, from_schema
from pytest_haulwork.generators.infer.proposal import LoadProposal
from pytest_haulwork.generators.new.draft import Draft, Keys, bearer, document_url, set_address
from pytest_haulwork.generators.new.records import FoundRecords, find_records, take_records, write_load, write_table
from pytest_haulwork.generators.trials import reopen_task
from pytest_haulwork.http.paging.envelope import Envelope
from pytest_haulwork.http.paging.signs import ReplyField, Sign, fields_in, means
from pytest_haulwork.http.paging.unpaged import KnownParams, in_yaml, is_complete, propose_pagination
from pytest_haulwork.rules.dapu.load import spelled_for_sql
from pytest_haulwork.scenarios.session import Session

_DEEPEST = 4
_URL = "url"  # stands for a text of that format, as the names of JSON's types stand for other values


def from_document(session: Session, draft: Draft, location: str, wanted: str | None, auth: Keys | None) -> None:
    """Write a task's request, load and table from the operation `wanted` of the document at `location`."""
    name = location.partition("?")[0].rpartition("/")[2] or "the document"
    try:
        api = OpenApi(Documents(session.network), location, name, Position("--openapi"))
    except Unchecked as reason:
        raise HaulworkError(Secrets().mask_foreign(str(reason))) from None
    operation = _find_operation(api, wanted)
    _add_request(draft, api, operation, location, auth)
    file = os.path.relpath(_document_in_project(draft, api, location), draft.folder)
    url = document_url(draft, location) if is_url(location) else None
    keys = {"file": quote(Path(file).as_posix()), "url": url, "operation_id": operation.id}
    draft.source["openapi"] = {key: value for key, value in keys.items() if value}
    _add_load(session, draft, api, operation)


def _add_load(session: Session, draft: Draft, api: OpenApi, operation: Operation) -> None:
    try:
        outline = _outline_of(api.schema_for(operation, operation.success_status, accept=""))
        records = find_records(outline, draft.nouns)
    except Unchecked as reason:
        records = FoundRecords(doubt=str(reason))
    take_records(draft, records)
    if records.doubt:
        return
    with reopen_task(session, draft.project.routes, draft.task_id) as (fresh, files):
        fetch = files.task.fetches[0].changed(records_path=records.path)
        evidence = from_schema(fresh.contracts, files, fetch, None, Evidence("", RowLevel(), RowLevel()))
    if evidence is None:
        take_records(draft, FoundRecords(doubt="the schema lists none of their fields"))
        return
    proposal = LoadProposal(files.task, fetch, None, evidence)
    if not evidence.records.is_single:
        _add_paging(draft, api, operation, outline)
    write_load(draft, proposal, records)
    write_table(draft, proposal)
    _write_optional(draft, proposal)


def _find_operation(api: OpenApi, wanted: str | None) -> Operation:
    reads = {operation.id or operation.path: operation for operation in api.operations if operation.method == "GET"}
    found = [operation for operation in api.operations if wanted and wanted in (operation.id, str(operation))]
    found += [operation for operation in reads.values() if operation.path == wanted]
    if not found:
        choices = f"its GET operations are {listing(reads, 30)}" if reads else "it has no GET operation"
        if not wanted:
            raise HaulworkError(f"name an operation of {api.name} with --operation: {choices}")
        raise HaulworkError(f"{api.name} has no operation `{wanted}`: {suggest(wanted, reads, choices)}")
    if found[0].method != "GET":
        raise HaulworkError(f"`{wanted}` is a {found[0].method}, which may change data: name a GET operation")
    return found[0]


def _add_request(draft: Draft, api: OpenApi, operation: Operation, location: str, auth: Keys | None) -> None:
    """Give the draft the operation's request. A required value that the document lacks becomes a variable."""
    unknown: list[str] = []

    def variable(name: str) -> str:
        unknown.append(draft.variable_for(name))
        return f"%{unknown[-1]}%"

    server = api.server_of(operation)
    if is_url(location) and not is_url(server):
        server = urljoin(re.sub(r"(?<=//)[^/]*@", "", location), server or "/")
    if not is_url(server):
        server = variable("url") + re.sub(r"^//[^/]*", "", server)
    path = re.sub(r"\{([^{}]*)\}", lambda found: variable(found[1]), operation.path)
    usual_auth = _usual_auth(draft, api.security_of(operation))
    set_address(draft, server.rstrip("/") + path, auth, usual_auth, base=server.rstrip("/"))
    if usual_auth and draft.auth is usual_auth:
        unknown += re.findall(r"%(\w+)%", str(usual_auth))
    for parameter in api.parameters(operation):
        is_implied = parameter.location == "header" and parameter.name.lower() in IMPLIED_HEADERS
        is_supplied = is_implied or parameter.location == "path" or (draft.auth and names_a_secret(parameter.name))
        if parameter.is_required and not is_supplied:
            value = variable(parameter.name) if parameter.default is None else parameter.default
            if parameter.location == "header":
                draft.source.setdefault("headers", {})[parameter.name] = jsontext.as_text(value)
            else:
                draft.add_param(parameter.name, value)
    if unknown:
        remedy = "Export each such variable, or edit the files."
        draft.notes.append(f"The document gives no value for {listing(unknown)}. {remedy}")


def _usual_auth(draft: Draft, schemes: list[dict[str, Any]]) -> Keys | None:
    """Return the `auth` for the first security scheme that the route's runner can use."""
    for scheme in schemes:
        kind = str(scheme.get("scheme", scheme.get("type"))).lower()
        if kind in ("bearer", "oauth2", "openidconnect"):
            return bearer(draft.variable_for("token"))
        if kind == "basic":
            user, password = draft.variable_for("user"), draft.variable_for("password")
            return {"method": "basic", "username": f"%{user}%", "password": f"%{password}%"}
        if kind == "apikey" and scheme.get("in") in ("header", "query") and not draft.is_under_dapu:
            value = f"%{draft.variable_for('api_key')}%"
            return {"method": "api_key", "in": scheme["in"], "name": scheme.get("name"), "value": value}
    return None


def _document_in_project(draft: Draft, api: OpenApi, location: str) -> Path:
    """The document as a file of the project, so that tests can read it offline and in any checkout."""
    path = Path(os.path.abspath(location))
    names_other_files = api.names_other_files
    if not is_url(location) and (names_other_files or path.is_relative_to(draft.project.root)):
        return path
    if names_other_files:
        raise HaulworkError(f"{api.name} refers to other files: save them all in the project, and name the first")
    copy = draft.route_file.with_name("openapi.json")
    text = api.text_for(copy.name)
    if copy.exists() and copy.read_bytes() != text.encode():
        copy = draft.folder / copy.name
    if not copy.exists():
        draft.edits.write(copy, text)
    return copy


def _write_optional(draft: Draft, proposal: LoadProposal) -> None:
    """List under `contract.optional` the columns that the document lets a record lack, so that a load may lack them."""
    absent = [column.name for column in proposal.columns if column.field and column.field.may_be_absent]
    if items := [f"    - {as_written(spelled_for_sql(name))}" for name in absent if name not in proposal.key]:
        lines = ["contract:", "  # The document lets a record lack these.", "  optional:", *items, ""]
        draft.edits.write(draft.folder / TEST_FILE, "\n".join(lines))


def _outline_of(schema: ReplySchema, steps: Steps = ()) -> Any:
    """A value of the schema's shape. It has the fields outside lists, and an empty object in a list of objects."""
    forms, depth = schema.forms_at(steps)
    if depth < len(steps):
        return None
    types = [kind for kind in map(type_of, forms) if kind not in (None, "null")]
    if "object" in types:
        names = [name for form in forms for name in form.get("properties", {})] if len(steps) < _DEEPEST else []
        return {name: _outline_of(schema, (*steps, name)) for name in dict.fromkeys(names)}
    if "array" in types:
        kinds = list(map(type_of, schema.forms_at((*steps, 0))[0]))
        return [{}] if "object" in kinds else kinds[:1]
    if any(form.get("format") in ("uri", "url", "uri-reference") for form in forms):
        return _URL
    return types[0] if types else None


def _add_paging(draft: Draft, api: OpenApi, operation: Operation, outline: Any) -> None:
    """Give the draft the `pagination` that the document's names suggest, or else a note or a doubt about paging."""
    fields = [field for field in fields_in(outline) if not isinstance(field.value, list)]
    params = _known_params([parameter for parameter in api.parameters(operation) if parameter.location == "query"])
    keys = propose_pagination(_described_envelope(fields, api.reply_headers(operation), params), params)
    if is_complete(keys) and not draft.is_under_dapu:
        draft.source["pagination"] = keys
        draft.notes.append(f"It pages by {in_yaml(keys)}, to judge by the document's names.")
        return
    hints = [name for name in params.names if _takes_cursor(name) or means(name, "size")]
    hints += [field.name for field in fields if any(map(field.leads_on_as, ("link", "token", "more")))]
    if is_complete(keys) or any(not means(hint, "size") for hint in hints):
        names = listing(f"`{hint}`" for hint in hints)
        draft.doubt_paging(f"the document shows only {names}")
    elif hints:
        draft.notes.append(f"The document shows no next page, though `{hints[0]}` may limit the records.")
    else:
        draft.notes.append("The document shows no next page.")


def _known_params(parameters: list[Parameter]) -> KnownParams:
    by_name = {parameter.name: parameter for parameter in parameters}
    cursors = list(filter(_takes_cursor, by_name))
    from_zero = [name for name in by_name if means(name, "page") and _counts_from_zero(by_name[name])]
    return KnownParams(list(by_name), cursors[0] if len(cursors) == 1 else None, from_zero)


def _counts_from_zero(parameter: Parameter) -> bool:
    if parameter.default is not None:
        return bool(parameter.default == 0)
    return any(form.get("minimum") == 0 for form in parameter.schema.forms_at(())[0])


def _described_envelope(fields: list[ReplyField], headers: list[str], params: KnownParams) -> Envelope:
    """Return the envelope that a first page would have. Each field's value is the name of its type."""
    if link := next(filter(_is_next_url, fields), None):
        return Envelope([Sign.of("url", link)])
    if "link" in map(str.lower, headers):
        return Envelope([Sign(("link",), _URL, kind="url")])
    scalars = [field for field in fields if field.value in ("string", "integer")]
    cursors = [field for field in scalars if field.leads_on_as("token")]
    cursors = cursors or [field for field in scalars if field.leads_on_as("possible pointer")]
    if params.cursor and len(cursors) == 1:
        flags = [Sign.of("flag", field) for field in fields if field.value == "boolean" and field.leads_on_as("more")]
        return Envelope([Sign.of("token", cursors[0]), *flags])
    totals = [field for field in fields if field.value == "integer" and field.means("total")]
    return Envelope(total=totals[0] if len(totals) == 1 else None)


def _is_next_url(field: ReplyField) -> bool:
    names_a_url = field.key.lower().endswith(("url", "uri", "link", "href")) or "link" in str(field.steps[0])
    return field.leads_on_as("link") and (field.value == _URL or (field.value == "string" and names_a_url))


def _takes_cursor(name: str) -> bool:
    return means(name, "possible pointer") or means(name, "token")
