"""The finished trials of a search, on disk as soon as each is known."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Set
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pydantic

from ettap._files import existing, replacing
from ettap._limits import REPORT_FILE
from ettap.devtools.reduce.child import Outcome
from ettap.errors import EttapError

_HEADER = {"format": "ettap-journal", "version": 1}


class Journal:
    """Lines of JSON: which search this is, then one for each trial. Without a path, only memory.

    Attributes:
        resumed: How many trials the file held already.
    """

    def __init__(self, path: Path | None, search: str, timeout: float) -> None:
        self._path = path
        self._outcomes: dict[frozenset[str], Outcome] = {}
        if path and path.exists():
            self._read(existing(path, "journal", REPORT_FILE), search, timeout)
        elif path:
            with replacing(path) as scratch:
                scratch.write_text(json.dumps({**_HEADER, "search": search}) + "\n")
        self.resumed = len(self._outcomes)

    def __len__(self) -> int:
        return len(self._outcomes)

    def get(self, delegated: Set[str]) -> Outcome | None:
        return self._outcomes.get(frozenset(delegated))

    def add(self, delegated: Set[str], outcome: Outcome) -> None:
        self._outcomes[frozenset(delegated)] = outcome
        if self._path:
            line = json.dumps({"delegated": sorted(delegated), **asdict(outcome)})
            with self._path.open("a+b") as file:
                file.seek(-1, os.SEEK_END)
                file.write(("" if file.read(1) == b"\n" else "\n").encode() + f"{line}\n".encode())
                file.flush()
                os.fsync(file.fileno())

    def _read(self, path: Path, search: str, timeout: float) -> None:
        first, *rest = path.read_bytes().split(b"\n")
        header = next(iter(_parsed([first])), {})
        if header.get("format") != _HEADER["format"]:
            raise EttapError(f"{str(path)!r} exists, and is no journal. Choose another name.")
        if header.get("version") != _HEADER["version"]:
            raise EttapError(f"{str(path)!r} has a newer format version. Upgrade ettap.")
        if header.get("search") != search:
            raise EttapError(
                f"{str(path)!r} is the journal of another model, other inputs or other settings. "
                "Choose another name, or delete it."
            )
        for entry in _parsed(rest):
            try:
                trial = pydantic.TypeAdapter(_Line).validate_python(entry)
            except pydantic.ValidationError:
                continue
            if trial.time_limit is None or trial.time_limit >= timeout:
                self._outcomes[trial.delegated] = Outcome(
                    trial.kind, trial.message, trial.time_limit
                )


@dataclass(frozen=True, kw_only=True)
class _Line(Outcome):
    delegated: frozenset[str]


def _parsed(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """A search that was killed may have left half a line. That trial is made again."""
    for line in lines:
        with contextlib.suppress(ValueError):
            if isinstance(entry := json.loads(line), dict):
                yield entry
