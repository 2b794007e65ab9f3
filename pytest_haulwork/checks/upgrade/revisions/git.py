"""Asking git and the CI service which commit is the base, and what it holds. Nothing is written to the repository."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from pytest_haulwork import HaulworkError

_ABSENT = "000000"  # the modes of a path in a commit
_LINK = "120000"
SUBMODULE = "160000"
# A commit hook is given these. They describe the commit being made, and mislead git when it runs in a subfolder.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
_SETTINGS = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
_NO_REPOSITORY = "the project is not in a git repository; commit it to one"
_NO_CHECKOUT = "the project is not in a git repository; a job needs the program `git` before its checkout step"

_USUAL_BRANCHES = ("origin/HEAD", "origin/main", "origin/master", "main", "master")
_DEEPEN = "fetch the whole history (`fetch-depth: 0` on GitHub, `GIT_DEPTH: 0` on GitLab, or `git fetch --unshallow`)"


class NoBase(HaulworkError):
    """There is no commit to compare with. The text says why, and what to do about it."""


class OldFile(Struct, frozen=True):
    """What a commit has at a path."""

    mode: str
    blob: str

    @property
    def is_link(self) -> bool:
        return self.mode == _LINK


Edited = dict[Path, OldFile | None]  # each path, with what the base has there


class FileChange(NamedTuple):
    """One path in two commits. A side is None where that commit has no such file."""

    path: Path
    old: OldFile | None
    new: OldFile | None


class Repository:
    """The repository that a folder lies in. Paths, given and returned, are absolute and lead through no link."""

    def __init__(self, folder: Path) -> None:
        if not any(os.path.lexists(above / ".git") for above in (folder, *folder.parents)):
            # Where a job's container has no git, GitHub's checkout brings only the files.
            raise NoBase(_NO_CHECKOUT if os.environ.get("GITHUB_ACTIONS") else _NO_REPOSITORY)
        self.top = folder
        shallow, _, top = self._text("rev-parse", "--is-shallow-repository", "--show-toplevel").partition("\n")
        self.top = Path(top)
        self.is_shallow = shallow == "true"

    def commits(self, names: Iterable[str]) -> dict[str, str]:
        """Return the commit of each name. Names that git does not know are left out."""
        names = [name for name in names if name.isprintable()]
        questions = "".join(f"{name}^{{commit}}\n" for name in names)
        answers = self._text("cat-file", "--batch-check=%(objectname)", given=questions).splitlines()
        return {name: answer for name, answer in zip(names, answers, strict=True) if " " not in answer}

    def branch_of(self, name: str) -> str:
        """Return the branch that a name such as origin/HEAD stands for."""
        return self._text("rev-parse", "--abbrev-ref", name)

    def merge_base(self, *commits: str) -> str | None:
        """Return the commits' best common ancestor, if they have one."""
        return os.fsdecode(_output(self._start("merge-base", *commits), tolerated=1)).strip() or None

    def possible_changes(self, commit: str, tracked_in: Path, new_in: list[Path], *, with_ignored: bool) -> Edited:
        """Return the paths at which the working tree may differ from a commit, with what the commit has there.

        No file is read, so a new time stamp is enough to be listed. `confirm_changes` sorts those files out.
        """
        ignoring = [] if with_ignored else ["--exclude-standard"]
        tracked = ["diff-index", "-z", "--raw", "--no-renames", commit, "--", *self._inside([tracked_in])]
        untracked = ["ls-files", "-z", "--others", *ignoring, "--", *self._inside(new_in)]
        with self._start(*tracked) as comparing, self._start(*untracked) as listing:
            compared = _output(comparing)
            listed = _fields(_output(listing))
        found: Edited = {self.top / name: None for name in listed}
        return found | {path: old for path, old, _ in self._raw_changes(compared)}

    def confirm_changes(self, candidates: Edited) -> Edited:
        """Return those of the paths at which the working tree really does not hold the old file."""
        to_hash = {}
        same = set()
        for path, old in candidates.items():
            if old and not os.path.islink(path) and os.path.isfile(path) and "\n" not in str(path):
                to_hash[path] = old.blob
        if to_hash:
            blobs = self._text("hash-object", "--stdin-paths", given="".join(f"{path}\n" for path in to_hash))
            same = {path for path, blob in zip(to_hash, blobs.split(), strict=True) if blob == to_hash[path]}
        return {path: old for path, old in candidates.items() if path not in same}

    def files(self, commit: str) -> dict[Path, OldFile]:
        found = {}
        for line in _fields(_output(self._start("ls-tree", "-r", "-z", commit))):
            facts, _, name = line.partition("\t")
            mode, _, blob = facts.split()
            found[self.top / name] = OldFile(mode, blob)
        return found

    def has_folder(self, commit: str, folder: Path) -> bool:
        return folder == self.top or bool(self._text("ls-tree", "-d", commit, "--", *self._inside([folder])))

    def changes(self, since: str, until: str, folders: Iterable[Path]) -> list[FileChange]:
        """Return the files in which two commits differ."""
        if since == until:
            return []
        arguments = ["-r", "-z", "--no-renames", since, until, "--", *self._inside(folders)]
        return self._raw_changes(_output(self._start("diff-tree", *arguments)))

    def history(self, since: str, folders: Iterable[Path]) -> list[FileChange]:
        """Return what each commit from `since` to HEAD has changed."""
        commits = self._text("rev-list", f"{since}..HEAD")
        arguments = ["--stdin", "--no-commit-id", "-r", "-z", "--no-renames", "--", *self._inside(folders)]
        return self._raw_changes(_output(self._start("diff-tree", *arguments), f"{commits}\n")) if commits else []

    def contents(self, files: Iterable[OldFile]) -> dict[str, bytes]:
        """Return each file's bytes, by the hash of its blob."""
        blobs = list({file.blob for file in files})
        answer = _output(self._start("cat-file", "--batch=%(objectsize)"), "".join(f"{blob}\n" for blob in blobs))
        found = {}
        position = 0
        for blob in blobs:
            start = answer.index(b"\n", position) + 1
            size = answer[position : start - 1]
            if not size.isdigit():
                raise NoBase("this partial clone lacks the base's files; clone without `--filter`")
            found[blob] = answer[start : start + int(size)]
            position = start + int(size) + 1
        return found

    def _raw_changes(self, output: bytes) -> list[FileChange]:
        fields = _fields(output)
        changes = []
        for facts, name in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_blob, new_blob, _ = facts.removeprefix(":").split()
            old = None if old_mode == _ABSENT else OldFile(old_mode, old_blob)
            new = None if new_mode == _ABSENT else OldFile(new_mode, new_blob)
            changes.append(FileChange(self.top / name, old, new))
        return changes

    def _inside(self, folders: Iterable[Path]) -> list[str]:
        """Folders as git takes them. One that holds the repository stands for all of it."""
        names = []
        for folder in folders:
            if folder.is_relative_to(self.top):
                names.append(str(folder.relative_to(self.top)))
            elif self.top.is_relative_to(folder):
                names.append(".")
        return names

    def _text(self, *arguments: str, given: str = "") -> str:
        return os.fsdecode(_output(self._start(*arguments), given)).removesuffix("\n")

    def _start(self, *arguments: str) -> "subprocess.Popen[bytes]":
        environment = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
        command = ["git", "-C", str(self.top), "--literal-pathspecs", "-c", "core.fsmonitor=false", *arguments]
        pipe = subprocess.PIPE
        try:
            return subprocess.Popen(command, env=environment | _SETTINGS, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise NoBase(f"the program `git` cannot be run ({error.strerror}); install git") from None


def _output(process: "subprocess.Popen[bytes]", given: str = "", tolerated: int = 0) -> bytes:
    output, errors = process.communicate(os.fsencode(given))
    if process.returncode in (0, tolerated):
        return output
    complaint = " ".join(errors.decode(errors="replace").split()).removeprefix("fatal: ")
    if complaint.startswith("not a git repository (or any"):
        raise NoBase(_NO_REPOSITORY)
    if "git config --global --add safe.directory" in complaint:
        command = complaint[complaint.index("git config") :]
        raise NoBase(f"git refuses a checkout that another user owns, as in a job's container; run `{command}` first")
    raise NoBase(f"git says: {complaint}")


def _fields(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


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
        defaults = _remote_first(job.default_branch) or list(_USUAL_BRANCHES)
        self._names = [ref, f"origin/{ref}"] if ref else defaults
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
        tip = self._commits.get(branch)
        # A fork has a branch of that name too, which may be far behind.
        if stated and (tip is None or self._repository.merge_base(tip, stated.commit) != stated.commit):
            return stated
        if tip is None:
            raise NoBase(self._why_no_branch())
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
