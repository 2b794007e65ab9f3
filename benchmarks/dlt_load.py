"""The same loads with dlt, on its fast settings: python dlt_load.py API DATABASE MODE COUNT"""

import sys
import tempfile

import dlt
from dlt.sources.helpers.requests import Client

api, database, mode, count = sys.argv[1:]
client = Client()
MERGED = {"name": "items", "primary_key": "id", "write_disposition": "merge", "max_table_nesting": 0}


@dlt.defer
def deferred(number):
    return client.get(f"{api}/slow/items/{number}").json()


@dlt.resource(**MERGED)
def items():
    if mode == "reply":
        yield client.get(f"{api}/items?count={count}").json()
    for number in range(int(count)) if mode != "reply" else ():
        yield deferred(number) if mode == "slow" else client.get(f"{api}/items/{number}").json()


with tempfile.TemporaryDirectory() as folder:
    destination = dlt.destinations.postgres(database)
    dlt.pipeline("bench", folder, destination=destination, dataset_name="bench").run(items, loader_file_format="csv")
