"""Test projects in a git repository of their own."""

import subprocess

_WHO = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]


def git(folder, *commands):
    """Run each command, given as words, and give the output of the last."""
    for command in commands:
        done = subprocess.run(["git", *_WHO, *command.split()], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit(folder):
    git(folder, "add -A", "commit -q --allow-empty -m work")


def deploy(project, **files):
    """Commit the project to main, and start a branch for the change."""
    project.write(**files)
    git(project.root, "init -q -b main")
    commit(project.root)
    git(project.root, "checkout -q -b change")
    return project
