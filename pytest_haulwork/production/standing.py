"""The former name of `filestate`."""

from pytest_haulwork.production.filestate import state_of_task

task_standing = state_of_task
