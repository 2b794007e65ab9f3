"""Which commit is the base, by the repository's branches and by what GitHub Actions or GitLab CI says."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from pytest_haulwork.checks.upgrade.revisions.git import NoBase, Repository

_USUAL_BRANCHES = ("origin/HEAD", "origin/main", "origin/master", "main", "master")
_DEEPEN = "fetch the whole history (`fetch-depth: 0` on GitHub, `GIT_DEPTH: 0` on GitLab, or `git fetch --unshallow`)"


class _Job(Struct, frozen=True):
    """What the CI service says of this job. A field is empty outside CI, and where the service does not say."""

    default_branch: str = ""
    target: str = ""  # the branch that a pull request or a merge queue leads into
    target_commits: tuple[str, ...] = ()  # names for the target's commit that this job builds on, the best first
    before: str = ""  # the commit that a push has replaced
    lacks_event: bool = False  # it is a push, but GitHub's description of that cannot be read


def _current_job() -> _Job:
    """Read the job's facts from GitHub's variables, or else from GitLab's."""
    variables = defaultdict(str, os.environ)
    if (github := _github_job(variables)) != _Job():
        return github
    # The first is set for merged results and merge trains, where the second is too old.
    commits = (variables["CI_MERGE_REQUEST_TARGET_BRANCH_SHA"], variables["CI_MERGE_REQUEST_DIFF_BASE_SHA"])
    return _Job(
        default_branch=variables["CI_DEFAULT_BRANCH"],
        target=variables["CI_MERGE_REQUEST_TARGET_BRANCH_NAME"],
        target_commits=tuple(filter(None, commits)),
        before=_unless_zeros(variables["CI_COMMIT_BEFORE_SHA"]),
    )


def _github_job(variables: defaultdict[str, str]) -> _Job:
    event = None
    with suppress(OSError, msgspec.DecodeError), open(variables["GITHUB_EVENT_PATH"], "rb") as file:
        event = msgspec.json.decode(file.read())
    default_branch = _text_at(event, "repository", "default_branch")
    if queued_for := _text_at(event, "merge_group", "base_ref"):
        parent = _text_at(event, "merge_group", "base_sha")
        return _Job(default_branch, queued_for.removeprefix("refs/heads/"), (parent,))
    if target := variables["GITHUB_BASE_REF"] or _text_at(event, "pull_request", "base", "ref"):
        commits = [_text_at(event, "pull_request", "base", "sha")]
        if variables["GITHUB_REF"].endswith("/merge"):  # the job's commit merges the pull request into its target
            commits.insert(0, f"{variables['GITHUB_SHA']}^1")
        return _Job(default_branch, target, tuple(filter(None, commits)))
    lacks_event = not event and variables["GITHUB_EVENT_NAME"] == "push"
    return _Job(default_branch, before=_unless_zeros(_text_at(event, "before")), lacks_event=lacks_event)


def _text_at(value: Any, *keys: str) -> str:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""


def _unless_zeros(name: str) -> str:
    """Both services write zeros where there is no commit, as for a new branch or a scheduled job."""
    return name if name.strip("0") else ""


class Revision(Struct, frozen=True):
    """The commit that production is taken to run."""

    commit: str
    branch: str
    tip: str  # the branch's newest commit
    remark: str = ""

    @property
    def short(self) -> str:
        return self.commit[:10]

    def __str__(self) -> str:
        return f"{self.branch} at {self.short}{self.remark}"


def find_revision(repository: Repository, ref: str, is_unchanged: Callable[[str], bool]) -> Revision:
    """Return the commit that production is taken to run, or raise NoBase.

    `ref` is the branch that the user has named, if any. `is_unchanged` compares the project with a commit.
    """
    return _Search(repository, ref).revision(is_unchanged)


class _Search:
    """One search for the base among the repository's branches and the commits that the CI service names."""

    def __init__(self, repository: Repository, ref: str) -> None:
        self._repository = repository
        self._ref = ref
        self._job = job = _current_job()
        self._names = [ref, f"origin/{ref}"] if ref else _remote_first(job.default_branch) or list(_USUAL_BRANCHES)
        others = [*_remote_first(job.target), *job.target_commits, job.before, "HEAD", "MERGE_HEAD"]
        self._commits = repository.commits(filter(None, [*self._names, *others]))
        # While a merge is being committed, the working tree holds the work of both sides.
        self._heads = [self._commits[name] for name in ("HEAD", "MERGE_HEAD") if name in self._commits]

    def revision(self, is_unchanged: Callable[[str], bool]) -> Revision:
        if not self._heads:
            raise NoBase("this branch has no commit yet; commit what production runs")
        revision = self._on_branch()
        if self._heads == [revision.commit] and is_unchanged(revision.commit):
            return self._before_head(revision)
        return revision

    def _on_branch(self) -> Revision:
        """Where HEAD has left the branch."""
        branch = self._first_known(self._names)
        if branch == "origin/HEAD":
            self._commits[branch := self._repository.branch_of(branch)] = self._commits["origin/HEAD"]
        stated = self._stated_target(branch)
        if not branch:
            if stated is None:
                raise NoBase(self._why_no_branch())
            return stated
        tip = self._commits[branch]
        # A fork has a branch of that name too, which may be far behind.
        if stated and self._repository.merge_base(tip, stated.commit) != stated.commit:
            return stated
        return self._merge_base(branch, tip)

    def _stated_target(self, branch: str) -> Revision | None:
        """The branch as the CI states it, where the pull request leads into it. The clone may lack the branch."""
        job = self._job
        wanted = (branch or self._ref or job.default_branch).removeprefix("origin/")
        leads_into_it = job.target == wanted if wanted else job.target in _USUAL_BRANCHES
        name = self._first_known(job.target_commits)
        if not (leads_into_it and name):
            return None
        tip = self._commits[name]
        commit = self._repository.merge_base(tip, *self._heads)
        return Revision(commit, job.target, tip) if commit else None

    def _merge_base(self, branch: str, tip: str) -> Revision:
        commit = tip if self._heads == [tip] else self._repository.merge_base(tip, *self._heads)
        if commit is None and self._repository.is_shallow:
            raise NoBase(f"this shallow clone does not reach back to where HEAD left {branch}; {_DEEPEN}")
        if commit is None:
            raise NoBase(f"HEAD shares no history with {branch}; name another branch with --haulwork-base")
        return Revision(commit, branch, tip)

    def _before_head(self, at_head: Revision) -> Revision:
        """HEAD is on the branch already, so only the CI knows what it has changed."""
        job = self._job
        if job.target:
            name = self._first_known([*job.target_commits, *_remote_first(job.target)])
            if not name:
                raise NoBase(self._why_lacking(job.target))
            revision = self._merge_base(job.target, self._commits[name])
            if revision.commit != at_head.commit:
                return revision
        elif job.before:
            before = self._commits.get(job.before)
            if before is None and self._repository.is_shallow:
                raise NoBase(f"this shallow clone lacks {job.before[:10]}, the commit before this push; {_DEEPEN}")
            if before is None:
                remedy = f"run `git fetch origin {job.before}`"
                raise NoBase(f"the repository lacks the commit before this push, as after a forced one; {remedy}")
            return Revision(before, at_head.branch, before, ", the commit before this push")
        elif job.lacks_event:
            raise NoBase("the file at GITHUB_EVENT_PATH, which names the commit before this push, cannot be read")
        return Revision(at_head.commit, at_head.branch, at_head.tip, ", which is HEAD, so there is nothing to compare")

    def _first_known(self, names: Iterable[str]) -> str:
        return next((name for name in names if name in self._commits), "")

    def _why_no_branch(self) -> str:
        if self._ref:
            remedy = _DEEPEN if self._repository.is_shallow else "name a branch, tag or commit, or `none`"
            return f"git knows no `{self._ref}`; {remedy}"
        if self._job.default_branch:
            return self._why_lacking(self._job.default_branch)
        if self._repository.is_shallow:
            return f"this shallow clone lacks origin/HEAD, main and master; {_DEEPEN}"
        return "the repository lacks origin/HEAD, main and master; name production's branch with --haulwork-base"

    def _why_lacking(self, branch: str) -> str:
        if self._repository.is_shallow:
            return f"this shallow clone lacks the branch {branch}; {_DEEPEN}"
        return f"the repository lacks the branch {branch}; run `git fetch origin {branch}:refs/remotes/origin/{branch}`"


def _remote_first(branch: str) -> list[str]:
    return [f"origin/{branch}", branch] if branch else []
