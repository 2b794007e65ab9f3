"""One night of dapu on a project; prints how each task ended. Runs under dapu's Python: `dapu_driver.py PROJECT`."""

import json
import sys
import traceback
from contextlib import redirect_stdout

from dapu.agents import agent_restapi
from dapu.enabler import DapuEnabler
from dapu.manager import DapuManager
from dapu.registrar import DapuRegistrar
from dapu.worker import DapuWorker

DONE = 1


def run(project):
    """Gives None if dapu stops before it reaches the tasks."""
    agent_restapi.sleep = lambda seconds: None  # it waits two seconds before every repeat
    try:
        DapuEnabler([project]).run()
        DapuRegistrar([project]).run()
    except (SystemExit, Exception):
        traceback.print_exc()
        return None
    manager = DapuManager([project])
    context = manager.context
    registry = context.find_registry_table_full_name("registry")
    agenda = context.find_registry_table_full_name("agenda")
    context.target(f"UPDATE {registry} SET last_end_ts = NULL", False)  # as if every pause were over
    manager.run()
    endings = {row[0]: "not queued" for row in context.target(f"SELECT task_id FROM {registry}")}
    while len(context.target(f"SELECT id FROM {agenda}")):
        DapuWorker([project]).run()
        for job in context.target(f"DELETE FROM {agenda} WHERE worker IS NOT NULL RETURNING task_id, status"):
            endings[job[0]] = "success" if job[1] == DONE else "failure"
        context.target(f"DELETE FROM {agenda} WHERE status <> 0", False)  # skipped for a later job of the same task
        # The worker gives up at a job that it cannot read, and one case must not hide the others.
        first = f"SELECT id FROM {agenda} ORDER BY priority, id LIMIT 1"
        for job in context.target(f"DELETE FROM {agenda} WHERE id = ({first}) RETURNING task_id"):
            endings[job[0]] = "stops the worker"
    return endings


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # dapu prints some of its errors
        endings = run(sys.argv[1])
    print(json.dumps(endings))
