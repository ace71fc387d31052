"""The folder by which ettap and the processes of a watched command tell each other things.

Each process that exports has a numbered folder there, with its `STEP`, `SUMMARY` and `RECORDING`.
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

REQUEST, FIX, NOT_WATCHED = "request", "fix", "not watched"
STEP, SUMMARY, RECORDING, IMPORTS = "step", "summary", "recording", "imports"
SCRIPT_ENDED = "script ended"
"""Says that from now on the process works only for ettap."""
HAS_ROOM = "has room"
"""Says that the model is so small that the memory of ettap's own imports does not matter."""


def write_json(path: Path, value: object) -> None:
    """A reader never finds half of it."""
    (part := path.with_suffix(".part")).write_text(json.dumps(value))
    part.replace(path)


class _Message:
    """A dataclass that is passed as a JSON file."""

    def write(self, path: Path) -> None:
        write_json(path, vars(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))


@dataclass(frozen=True)
class WatchRequest(_Message):
    """What ettap wants of the command's processes."""

    has_taps: bool = True
    """Whether to make tapped builds."""
    tap_budget: int | None = None
    lowering: int | None = None
    """With `method`: the only one that needs a tapped build."""
    method: str | None = None
    key: str = ""
    """That of ettap's account, in hex, to sign the code with."""
    crash: tuple[int, int, str] | None = None
    """The process and its step that are known to crash, and with what."""


@dataclass(frozen=True)
class Summary(_Message):
    """How the watching of one process has ended."""

    error: str = ""
    has_failed_last: bool = False
    """Whether its last lowering failed."""
    has_used_the_runtime: bool = False
    is_finished: bool = False
    """Whether any lowering made a program or failed."""
    mended: Sequence[str | None] = ()
    """Under `apply`: a digest of each program that the fix is for; None if it did not lower."""


def claimed(folder: Path, kind: str) -> int:
    """A number, from 1, that no other process gets for this kind of thing."""
    for number in itertools.count(1):
        try:
            (folder / f"{kind} {number}").mkdir()
            return number
        except FileExistsError:
            continue
    raise AssertionError


def numbered(folder: Path, kind: str) -> list[Path]:
    places = (folder / f"{kind} {number}" for number in itertools.count(1))
    return list(itertools.takewhile(Path.exists, places))
