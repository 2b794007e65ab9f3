"""Which commit is the base."""

import os

from msgspec import Struct

from pytest_haulwork.upgrade.revisions.git import NoBase, Repository

_USUAL_BRANCHES = ("origin/HEAD", "main", "origin/main", "master", "origin/master")
_TARGET_VARIABLES = ("GITHUB_BASE_REF", "CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
_DEEPEN = "fetch the whole history (`fetch-depth: 0` on GitHub, `GIT_DEPTH: 0` on GitLab, or `git fetch --unshallow`)"


class UnknownRef(NoBase):
    """The branch that was asked for does not exist."""


class Revision(Struct, frozen=True):
    """The merge base of HEAD and a branch."""

    commit: str
    branch: str
    tip: str  # the branch's newest commit
    caveat: str = ""

    @property
    def short(self) -> str:
        return self.commit[:10]

    def __str__(self) -> str:
        return f"{self.branch} at {self.short}{self.caveat}"


def find_revision(repository: Repository, ref: str) -> Revision:
    """With no `ref`, the branch is the pull request's target, or else one of the usual ones."""
    target = next(filter(None, map(os.environ.get, _TARGET_VARIABLES)), "")
    names = _candidates(ref, target)
    commits = repository.commits([*names, "HEAD", "MERGE_HEAD"])
    branch = next((name for name in names if name in commits), None)
    if branch is None and ref:
        remedy = _DEEPEN if repository.is_shallow else "name a branch, tag or commit, or `none`"
        raise UnknownRef(f"--haulwork-base: git knows no `{ref}`; {remedy}")
    if "HEAD" not in commits:
        raise NoBase("this branch has no commit yet; commit what production runs")
    if branch is None:
        raise NoBase(_why_no_branch(repository, target))
    # While a merge is being committed, the working tree holds the work of both sides.
    heads = [commits[name] for name in ("HEAD", "MERGE_HEAD") if name in commits]
    tip = commits[branch]
    is_at_branch = heads == [tip]
    commit = tip if is_at_branch else repository.merge_base(tip, *heads)
    if branch == "origin/HEAD":
        branch = repository.branch_of(branch)
    if commit is None and repository.is_shallow:
        raise NoBase(f"this shallow clone does not reach back to where HEAD left {branch}; {_DEEPEN}")
    if commit is None:
        raise NoBase(f"HEAD shares no history with {branch}; name another branch with --haulwork-base")
    if is_at_branch and repository.is_shallow:
        return Revision(commit, branch, tip, f", which is HEAD of a shallow clone; to compare with another, {_DEEPEN}")
    return Revision(commit, branch, tip)


def _candidates(ref: str, target: str) -> list[str]:
    if ref:
        return [ref, f"origin/{ref}"]
    if not target:
        return list(_USUAL_BRANCHES)
    # GitLab's shallow clone lacks the target branch, but may reach back to the merge base, which GitLab names.
    merge_base = os.environ.get("CI_MERGE_REQUEST_DIFF_BASE_SHA")
    return [f"origin/{target}", target, *filter(None, [merge_base])]


def _why_no_branch(repository: Repository, target: str) -> str:
    wanted = f"the target branch {target}" if target else "origin/HEAD, main and master"
    if repository.is_shallow:
        return f"this shallow clone lacks {wanted}; {_DEEPEN}"
    if target:
        return f"the repository lacks {wanted}; run `git fetch origin {target}:{target}`"
    return f"the repository lacks {wanted}; name production's branch with --haulwork-base"
