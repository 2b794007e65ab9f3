"""Which column an ODCS service level is about."""

import pytest
import yaml
from kit import SIMPLE

from pytest_haulwork.definitions.odcs.table import read_odcs
from pytest_haulwork.definitions.project import Project

OBJECTS = [
    {"name": "Goods", "physicalName": "items", "properties": [{"name": "sold", "physicalName": "sold_at"}]},
    {"name": "orders", "properties": [{"name": "placed"}]},
]


def read(project, name, element):
    level = {"property": name, "value": 4, "unit": "d", "element": element}
    head = {"apiVersion": "v3.1.0", "kind": "DataContract", "id": "c", "version": "1.0.0", "status": "active"}
    contract = yaml.safe_dump(head | {"schema": OBJECTS, "slaProperties": [level]})
    project.write(task=SIMPLE, test={"contract": {"odcs": "c.yaml"}}, files={"c.yaml": contract})
    files = Project(project.root / "routes").files("shop.public.items")
    return read_odcs(files.tests.contract.odcs, files.task)


@pytest.mark.parametrize(
    ("name", "element", "columns"),
    [
        ("latency", "Goods.sold", ["sold_at"]),
        ("ly", "Goods.sold", ["sold_at"]),
        ("Freshness", "ITEMS.sold", ["sold_at"]),
        ("freshness", "items.sold, orders.placed, goods.seen", ["sold_at", "seen"]),
        ("freshness", "public.items.sold", ["sold_at"]),
        ("freshness", 'dw."public"."items".sold', ["sold_at"]),
        ("freshness", "sold", ["sold_at"]),
        ("freshness", "placed", []),
        ("retention", "orders.placed", []),
        ("frequency", "items.sold", []),
    ],
)
def test_the_columns_that_must_be_fresh(project, name, element, columns):
    table = read(project, name, element)
    assert [(fresh.column, fresh.within) for fresh in table.fresh] == [(column, "4 days") for column in columns]
    assert table.unchecked == []


@pytest.mark.parametrize(
    ("name", "element", "said"),
    [
        ("freshness", "good.sold", "did you mean `Goods`?"),
        ("freshness", "sales.items.sold", "no object `sales.items`"),
        ("latency", "items", "names no column"),
        ("latency", "", "names no column"),
        ("latency", "sodl", "no object of the contract has the property `sodl`"),
        ("freshnes", "items.sold", "did you mean `freshness`?"),
        ("retention", "items.sold", "not `retention`"),
    ],
)
def test_no_level_is_dropped_without_a_word(project, name, element, said):
    table = read(project, name, element)
    (unchecked,) = table.unchecked
    assert said in f"{unchecked.reason} {unchecked.remedy}"
    assert table.fresh == []
