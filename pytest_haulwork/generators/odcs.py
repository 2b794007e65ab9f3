"""The work of `haulwork odcs`: tables and contracts as an ODCS document, which reads back to the same checks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.rows.cells import as_json_value, comparable_written, named_column
from pytest_haulwork.contracts.table.checker import ContractChecker, filled_query, logical_types
from pytest_haulwork.contracts.table.conditions import literal_sql, repeated_values
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, short_path
from pytest_haulwork.database.catalog.model import CatalogTable
from pytest_haulwork.database.catalog.snapshot import describe_table
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.sql.readonly import is_query
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.tables.table import TableColumn, find_column
from pytest_haulwork.definitions.analysis.references import references_of
from pytest_haulwork.definitions.columns.texts import JSON
from pytest_haulwork.definitions.odcs.table import LIMITS, LISTED_VALUES
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Reference, Requirement, Tolerance
from pytest_haulwork.generators.trials import LeftOut, require_definition
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.store import ScratchStore

Json = dict[str, Any]

_UNITS = (("d", 86_400), ("h", 3_600), ("m", 60))


class OdcsExport(Struct, frozen=True):
    """An ODCS contract, with what it leaves out."""

    text: str | None  # None without tables, and after any fault: half a contract could pass for a whole one
    left_out: list[tuple[str, str]]  # a task or a file, and why
    faults: list[Finding]


class TableContract(Struct, frozen=True, kw_only=True):
    """One table with all that is required of it. Each requirement names only columns that it has."""

    task: Task
    table: CatalogTable
    columns: dict[str, TableColumn]
    has_real_types: bool  # as opposed to those that `cols` suggests
    requirements: list[Requirement]
    references: list[tuple[Reference, Task]]
    sql: list[Script]  # those of only queries, since a rule in ODCS is one query with no statement before it
    fresh: list[tuple[str, Decimal]]  # a column, and how many seconds old its newest value may be

    def joined_with(self, other: "TableContract") -> "TableContract":
        """Add another task's requirements. Tasks of several routes may load one table, and all their contracts hold."""
        return replace(
            self,
            requirements=self.requirements + other.requirements,
            references=self.references + other.references,
            sql=self.sql + other.sql,
            fresh=self.fresh + other.fresh,
        )


def export_odcs(session: Session, tasks: list[TaskFiles]) -> OdcsExport:
    """Return one contract in YAML, with an object for each of the tasks' tables."""
    tables: dict[str, TableContract] = {}
    left_out = []
    faults: list[Finding] = []
    for files in tasks:
        try:
            contract = _inspect_table(session, files)
        except LeftOut as reason:
            left_out.append((files.task.id, str(reason)))
        except Fault as fault:
            faults += fault.findings
        else:
            stated = [Path(script.file) for script in contract.sql]
            unstated = [file for file in files.tests.contract.sql if file.path not in stated]
            left_out += [(short_path(file.path), "ODCS can state only queries as checks") for file in unstated]
            earlier = tables.get(files.task.table_name)
            tables[files.task.table_name] = earlier.joined_with(contract) if earlier else contract
    if faults or not tables:
        return OdcsExport(None, left_out, list(dict.fromkeys(faults)))
    document = jsontext.loads(jsontext.dumps(_document(list(tables.values()))))  # without the classes that know lines
    return OdcsExport(yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120), left_out, [])


def _inspect_table(session: Session, files: TaskFiles) -> TableContract:
    task = files.task
    require_definition(session, files)
    with closing(Sandbox(session, files.project)) as sandbox:
        database = ScratchStore(sandbox, files, setup=(), needs_sql=True).database()
        described = describe_table(database.connection, task.schema, task.table)
        if described is None:
            raise LeftOut("neither ver/ nor `cols` describes its table")
        checker = ContractChecker(
            task=task,
            contract=files.tests.contract,
            table=PostgresTable(database, task),
            database=lambda: database,
            has_real_types=sandbox.warehouse.built.has_real_table(task),
        )
        if errors := [finding for finding in checker.check_columns() if not finding.warning]:
            raise Fault.of(errors)
        fresh = []
        for freshness in checker.fresh:
            column = checker.fresh_column(freshness)
            ((seconds,),) = database.execute("SELECT extract(epoch FROM %s::interval)::numeric", (freshness.within,))
            fresh.append((column.name, seconds))
        scripts = [read_task_script(file, task.id) for file in files.tests.contract.sql]
        return TableContract(
            task=task,
            table=described,
            columns=checker.columns,
            has_real_types=checker.has_real_types,
            requirements=checker.requirements,
            references=list(_references(files, checker)),
            sql=[script for script in scripts if all(map(is_query, script.statements))],
            fresh=fresh,
        )


def _references(files: TaskFiles, checker: ContractChecker) -> Iterator[tuple[Reference, Task]]:
    """Yield the task's references, with their columns' names as the tables have them."""
    for reference, target in references_of(files):
        if target:
            own = tuple(named_column(checker.columns, name, reference.where).name for name in reference.columns)
            theirs = tuple(map(sql_name, reference.target_columns))
            yield Reference(own, reference.target, theirs, reference.where), target.task


class _Dumper(yaml.SafeDumper):
    """Writes YAML whose texts and numbers read back the same in YAML 1.1 and 1.2."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote a text that starts like a number. PyYAML leaves `1e3` bare, which YAML 1.2 reads as one."""
        style = None
        if "\n" in text:
            style = "|"
        elif text.lstrip("+-.")[:1].isdecimal():
            style = "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_decimal(self, number: Decimal) -> yaml.ScalarNode:
        text = format(number, "f")
        return self.represent_scalar("tag:yaml.org,2002:float" if "." in text else "tag:yaml.org,2002:int", text)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Decimal, _Dumper.represent_decimal)


def _document(tables: list[TableContract]) -> Json:
    """Return one ODCS contract, with an object for each table."""
    namesakes = Counter(contract.task.table for contract in tables)
    object_names = {
        task.table_name: f"{task.schema}_{task.table}" if namesakes[task.table] > 1 else task.table
        for task in (contract.task for contract in tables)
    }
    objects = []
    levels = []
    for contract in tables:
        task = contract.task
        physical_name = task.table_name if namesakes[task.table] > 1 else task.table
        names = {"name": object_names[task.table_name], "physicalName": physical_name}
        objects.append(names | _ObjectWriter(contract, object_names).object())
        levels += [_freshness(f"{names['name']}.{column}", seconds) for column, seconds in contract.fresh]
    routes = sorted({contract.task.route for contract in tables})
    name = tables[0].task.id if len(tables) == 1 else "+".join(routes)
    head = {"apiVersion": "v3.1.0", "kind": "DataContract", "id": name, "name": name}
    return head | _without_empty_values(version="1.0.0", status="active", schema=objects, slaProperties=levels)


def _without_empty_values(**values: Any) -> Json:
    return {key: value for key, value in values.items() if value not in (None, [], {})}


def _freshness(element: str, seconds: Decimal) -> Json:
    level = {"property": "freshness", "element": element}
    for unit, length in _UNITS:
        if seconds % length == 0:
            return level | {"value": int(seconds) // length, "unit": unit}
    return level | {"value": f"PT{seconds.normalize():f}S"}


class _ObjectWriter:
    """Builds the ODCS object of one table. `object_names` has those of the document's tables, by `schema.table`."""

    def __init__(self, contract: TableContract, object_names: dict[str, str]) -> None:
        self._object_names = object_names
        self._relationships: list[Json] = []
        self._contract = contract
        self._table = contract.table
        self._properties = {name: self._property(column) for name, column in contract.columns.items()}
        self._quality: list[Json] = []
        self._composite_keys: list[set[str]] = []
        self._key = self._primary_key()

    def object(self) -> Json:
        for position, name in enumerate(self._key, 1):
            self._properties[name] |= {"required": True, "primaryKey": True, "primaryKeyPosition": position}
        where = self._contract.task.where
        unique = [one.columns for one in self._table.constraints.values() if one.kind == "unique"]
        from_ddl = [Requirement(measure="duplicateValues", where=where, columns=key) for key in unique]
        for requirement in (*from_ddl, *_with_one_row_count(self._contract.requirements)):
            self._add(requirement)
        for reference, target in self._contract.references:
            self._add_relationship(reference, target)
        for script in self._contract.sql:
            description = f"{Path(script.file).name} finds nothing"
            for statement in script.statements:
                query = f"SELECT count(*) FROM (\n{statement.text}\n) AS violations"
                self._quality.append({"type": "sql", "description": description, "query": query, "mustBe": 0})
        return _without_empty_values(
            logicalType="object",
            physicalType=self._table.kind,
            description=self._table.comment,
            properties=list(self._properties.values()),
            relationships=self._relationships,
            quality=self._quality,
        )

    def _property(self, column: TableColumn) -> Json:
        described = self._table.columns[column.name]
        prop: Json = {"name": column.name, "logicalType": logical_types(column)[0]}
        if self._contract.has_real_types:
            prop["physicalType"] = column.declared
        if column.is_array:
            prop["items"] = {"logicalType": logical_types(replace(column, is_array=False))[0]}
        if described.comment:
            prop["description"] = described.comment
        if not described.nullable:
            prop["required"] = True
        return prop

    def _primary_key(self) -> tuple[str, ...]:
        """The table's own, else the key that rows are merged on."""
        for constraint in self._table.constraints.values():
            if constraint.kind == "primary key":
                return constraint.columns
        task = self._contract.task
        merged_on = self._table.constraints.get(task.constraint)
        if merged_on is None:
            return ()
        may_be_null = not task.keys and any(self._table.columns[name].nullable for name in merged_on.columns)
        return () if may_be_null else merged_on.columns

    def _add(self, requirement: Requirement) -> None:
        found = (find_column(self._contract.columns, name) for name in requirement.columns)
        columns = [column for column in found if column]
        is_unique = requirement.is_absolute and requirement.measure == "duplicateValues"
        if is_unique and {column.name for column in columns} == set(self._key):
            return
        prop = self._properties[columns[0].name] if len(columns) == 1 else None
        if is_unique and len(columns) > 1:
            self._add_composite_key(requirement, columns)
        elif prop is None:
            self._add_rule(self._quality, requirement, columns)
        elif requirement.measure in LIMITS:
            prop.setdefault("logicalTypeOptions", {})[requirement.measure] = requirement.argument
        elif requirement.is_absolute and requirement.measure == "nullValues":
            prop["required"] = True
        elif is_unique:
            prop["unique"] = True
        else:
            self._add_rule(prop.setdefault("quality", []), requirement, columns)

    def _add_relationship(self, reference: Reference, target: Task) -> None:
        target_name = self._object_names.get(target.table_name, target.table_name)
        targets = [f"{target_name}.{column}" for column in reference.target_columns]
        if len(targets) == 1:
            listed = self._properties[reference.columns[0]].setdefault("relationships", [])
            relationship: Json = {"type": "foreignKey", "to": targets[0]}
        else:
            listed = self._relationships
            own_name = self._object_names[self._contract.task.table_name]
            sources = [f"{own_name}.{column}" for column in reference.columns]
            relationship = {"type": "foreignKey", "from": sources, "to": targets}
        if relationship not in listed:
            listed.append(relationship)

    def _add_composite_key(self, requirement: Requirement, columns: list[TableColumn]) -> None:
        """State a key of several columns. datacontract-cli keeps one result a metric, so a further key goes in SQL."""
        names = {column.name for column in columns}
        if names in self._composite_keys:
            return
        if self._composite_keys:
            repeated = repeated_values(quoted_table(self._contract.task), columns, "1")
            requirement = replace(requirement, measure="sql", argument=f"SELECT count(*) FROM ({repeated}) AS repeated")
        self._composite_keys.append(names)
        self._add_rule(self._quality, requirement, columns)

    def _add_rule(self, rules: list[Json], requirement: Requirement, columns: list[TableColumn]) -> None:
        rule: Json = {"type": "library", "metric": requirement.measure}
        if requirement.measure == "sql":
            rule = {"type": "sql", "query": filled_query(requirement, self._contract.task)}
        elif arguments := _arguments(requirement, columns):
            rule["arguments"] = arguments
        rule[requirement.tolerance.comparison] = requirement.tolerance.limit
        if requirement.tolerance.in_percent:
            rule["unit"] = "percent"
        if requirement.is_warning:
            rule["severity"] = "warning"
        if rule not in rules:
            rules.append(rule)


def _with_one_row_count(requirements: list[Requirement]) -> list[Requirement]:
    """Join `min_rows` and `max_rows` into one rule, because datacontract-cli cannot run two."""
    counts = {one.tolerance.comparison: one for one in requirements if one.measure == "rowCount" and not one.is_warning}
    least = counts.get("mustBeGreaterOrEqualTo")
    most = counts.get("mustBeLessOrEqualTo")
    if not (least and most):
        return requirements
    ends = [least.tolerance.limit, most.tolerance.limit]
    tolerance = Tolerance("mustBe", ends[0]) if ends[0] == ends[1] else Tolerance("mustBeBetween", ends)
    others = [one for one in requirements if one is not least and one is not most]
    return [replace(least, tolerance=tolerance), *others]


def _arguments(requirement: Requirement, columns: list[TableColumn]) -> Json:
    if len(columns) > 1:
        return {"properties": [column.name for column in columns]}
    arguments: Json = {}
    if requirement.argument is not None:
        arguments[LISTED_VALUES[requirement.measure]] = _as_stored(columns[0], requirement.argument)
    if requirement.pattern is not None:
        arguments["pattern"] = requirement.pattern
    return arguments


def _as_stored(column: TableColumn, written: list[Any]) -> list[Any]:
    """Return the listed values in the column's own type, which other tools insist on."""
    possible = [value for value in written if value is not None and literal_sql(column, value)]
    if column.is_array or column.kind is JSON:
        return possible
    return [as_json_value(key) for key in comparable_written(column, possible)]
