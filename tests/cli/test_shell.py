import subprocess
import sys
from pathlib import Path

import pytest
from kit import DDL, OWN, SIMPLE, TWO, fake, scenario, task

NAMES = "SELECT string_agg(name, '+' ORDER BY id) FROM public.items"


@pytest.mark.parametrize("ddl", [{}, {"ddl": DDL}])
def test_tables_of_a_failed_scenario(project, haulwork, monkeypatch, ddl):
    monkeypatch.setenv("PGDATABASE", "production")
    before = project.write(task=SIMPLE, test=scenario(fake(TWO), row_count=9), **ddl).contents()
    status, output = haulwork("shell", "shop.public.items::s", "-c", NAMES)
    assert status == 0
    assert [text for text in ("Tänav+O'Neil", "has 2 rows, not 9", "has failed at result") if text not in output] == []
    assert project.contents() == before


def test_setup_has_run_though_the_first_request_fails(project, haulwork):
    test = scenario({"reply": {"status": 500}}, stage={"setup": "seed.sql"})
    project.write(task=SIMPLE, ddl=DDL, test=test, files={"seed.sql": "INSERT INTO items VALUES (1, 'seeded')"})
    status, output = haulwork("shell", "shop.public.items", "-c", NAMES)
    assert (status, "has failed at 1-restapi" in output, "seeded" in output) == (0, True, True), output


def test_psql_reads_its_input_and_sees_the_given_rows(project):
    mart = task({"do": "shadow", "input": "q.sql"}, depends=["shop.public.items"])
    files = {"/routes/shop/public/mart/haulwork.yaml": mart, "/routes/shop/public/mart/q.sql": "SELECT nothing"}
    project.write(route=OWN, task=SIMPLE, test=scenario(fake(TWO)), files=files)
    command = [Path(sys.executable).with_name("haulwork"), "shell", "shop.public.mart"]
    done = subprocess.run(command, input=f"{NAMES}; SHOW timezone;", capture_output=True, text=True, check=True)
    assert "Tänav+O'Neil" in done.stdout
    assert "UTC" in done.stdout
    assert "has failed at 1-shadow" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["shop.public.items", "-c", "SELECT nothing"], 1, 'column "nothing" does not exist'),
        (["shop.public.items::ss"], 2, "no offline scenario `ss`: did you mean `s`?"),
        (["shop.public.item"], 2, "did you mean `shop.public.items`?"),
    ],
)
def test_errors(project, haulwork, arguments, status, words):
    project.write(task=SIMPLE, test=scenario(fake(TWO)))
    found, output = haulwork("shell", *arguments)
    assert (found, words in output) == (status, True), output
