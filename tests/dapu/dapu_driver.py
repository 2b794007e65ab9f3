"""Run a project with dapu, and print how each task ended. Runs under dapu's Python: `dapu_driver.py PROJECT`."""

import json
import sys
from contextlib import redirect_stdout

from dapu.agents import agent_restapi
from dapu.enabler import DapuEnabler
from dapu.job import DapuJob
from dapu.manager import DapuManager
from dapu.registrar import DapuRegistrar
from dapu.worker import DapuWorker


def run(project):
    agent_restapi.sleep = lambda seconds: None  # it waits two seconds before every repeat
    DapuEnabler([project]).run()
    DapuRegistrar([project]).run()
    DapuManager([project]).run()
    worker = DapuWorker([project])
    worker.worker_create()
    context = worker.context
    endings = {row[0]: "not queued" for row in context.target("SELECT task_id FROM meta.registry")}
    # The worker's own loop stops at a job that it cannot read, and one case must not hide the others.
    for job_id, task_id in list(context.target("SELECT id, task_id FROM meta.agenda ORDER BY id")):
        try:
            job = DapuJob(job_id, context)
        except TypeError:
            endings[task_id] = "no actions"
        else:
            endings[task_id] = "success" if job.run() else "failure"
    return endings


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # dapu prints some of its errors
        endings = run(sys.argv[1])
    print(json.dumps(endings))
