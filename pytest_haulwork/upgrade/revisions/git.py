"""The `git` program, asked only what it can answer without writing to the repository."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from pytest_haulwork import HaulworkError

_ABSENT = "000000"
_LINK = "120000"
_SUBMODULE = "160000"
# A commit hook is given these. They describe the commit being made, and mislead git when it runs in a subfolder.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
_SETTINGS = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
_NO_REPOSITORY = "the project is not in a git repository; commit it to one"


class NoBase(HaulworkError):
    """The text says why there is nothing to compare with, and what to do about it."""


class OldFile(Struct, frozen=True):
    """What a commit has at a path."""

    mode: str
    blob: str

    @property
    def is_link(self) -> bool:
        return self.mode == _LINK

    @property
    def is_submodule(self) -> bool:
        return self.mode == _SUBMODULE


class Repository:
    """The repository that a folder lies in. Paths, given and returned, are absolute and lead through no link."""

    def __init__(self, folder: Path) -> None:
        if not any(os.path.lexists(above / ".git") for above in (folder, *folder.parents)):
            raise NoBase(_NO_REPOSITORY)
        self.top = folder
        shallow, _, top = self._text("rev-parse", "--is-shallow-repository", "--show-toplevel").partition("\n")
        self.top = Path(top)
        self.is_shallow = shallow == "true"

    def commits(self, names: Iterable[str]) -> dict[str, str]:
        """The commit of each name that has one."""
        names = [name for name in names if name.isprintable()]
        questions = "".join(f"{name}^{{commit}}\n" for name in names)
        answers = self._text("cat-file", "--batch-check=%(objectname)", given=questions).splitlines()
        return {name: answer for name, answer in zip(names, answers, strict=True) if " " not in answer}

    def branch_of(self, name: str) -> str:
        """The branch that a name such as origin/HEAD stands for."""
        return self._text("rev-parse", "--abbrev-ref", name)

    def merge_base(self, *commits: str) -> str | None:
        process = self._start("merge-base", *commits)
        return os.fsdecode(_output(process, tolerated=1)).strip() or None

    def differences(
        self, commit: str, tracked_in: Path, untracked_in: Iterable[Path], *, with_ignored: bool
    ) -> dict[Path, OldFile | None]:
        """The paths at which the working tree differs from a commit, each with what the commit has there."""
        ignoring = [] if with_ignored else ["--exclude-standard"]
        tracked = ["diff-index", "-z", "--raw", "--no-renames", commit, "--", *self._inside([tracked_in])]
        untracked = ["ls-files", "-z", "--others", *ignoring, "--", *self._inside(untracked_in)]
        with self._start(*tracked) as comparing, self._start(*untracked) as listing:
            compared = _fields(_output(comparing))
            listed = _fields(_output(listing))
        old_files = dict.fromkeys(listed) | self._confirmed(compared)
        return {self.top / name: old for name, old in old_files.items()}

    def added(self, since: str, until: str, folder: Path) -> list[Path]:
        """The files that one commit has and an earlier one lacks."""
        arguments = ["-r", "-z", "--name-only", "--no-renames", "--diff-filter=A", since, until]
        names = _fields(_output(self._start("diff-tree", *arguments, "--", *self._inside([folder]))))
        return [self.top / name for name in names]

    def contents(self, files: Iterable[OldFile]) -> dict[str, bytes]:
        """Each file's bytes, by its blob."""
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

    def _confirmed(self, compared: list[str]) -> dict[str, OldFile | None]:
        """git lists a file whose time stamp has changed, since it may not note in the index that the rest has not."""
        found: dict[str, OldFile | None] = {}
        doubted: dict[str, str] = {}
        for facts, name in zip(compared[::2], compared[1::2], strict=True):
            old_mode, new_mode, old_blob, _, status = facts.removeprefix(":").split()
            found[name] = None if old_mode == _ABSENT else OldFile(old_mode, old_blob)
            fits_a_line = "\n" not in name and not name.startswith('"')
            if status == "M" and new_mode not in (_LINK, _SUBMODULE) and fits_a_line:
                doubted[name] = old_blob
        if doubted:
            blobs = self._text("hash-object", "--stdin-paths", given="".join(f"{name}\n" for name in doubted))
            for name, blob in zip(doubted, blobs.split(), strict=True):
                if blob == doubted[name]:
                    del found[name]
        return found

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
    raise NoBase(f"git says: {complaint}")


def _fields(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]
