"""The `git` program, asked only what it can answer without writing to the repository."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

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
