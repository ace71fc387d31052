"""The finished trials of a search, on disk as soon as each is known."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Set
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from ettap._files import existing, writable, write_text, writing
from ettap._limits import REPORT_FILE
from ettap.errors import EttapError
from ettap.search.outcome import Outcome

_FORMAT, _VERSION = "ettap-journal", 3
"""Version 1 lacks `settings`. Before 3, no trial names a node that it keeps off."""


class SearchDigests(NamedTuple):
    """Hashes of a journal's model, inputs and settings."""

    subject: str
    settings: str = ""


class Journal:
    """A search's finished trials, as lines of JSON after a header. Without a path, only memory.

    Attributes:
        resumed: How many trials the file held already.
    """

    def __init__(self, path: Path | None, search: SearchDigests, timeout: float) -> None:
        self._path, self._search = path, search
        self._outcomes: dict[frozenset[str], Outcome] = {}
        if path and path.exists() and existing(path, "journal", REPORT_FILE).stat().st_size:
            self._read(writable(path), timeout)
        else:
            self.forget()
        self._stored, self.resumed = set(self._outcomes), len(self._outcomes)

    def forget(self) -> None:
        self._outcomes, self._stored, self.resumed = {}, set(), 0
        if self._path:
            subject, settings = self._search
            header = {"format": _FORMAT, "version": _VERSION, "search": subject}
            write_text(self._path, json.dumps({**header, "settings": settings}) + "\n")

    def is_from_the_file(self, delegated: Set[str]) -> bool:
        return frozenset(delegated) in self._stored

    def __len__(self) -> int:
        return len(self._outcomes)

    def get(self, delegated: Set[str]) -> Outcome | None:
        return self._outcomes.get(frozenset(delegated))

    def add(self, delegated: Set[str], outcome: Outcome) -> None:
        is_new = self.get(delegated) != outcome
        self._outcomes[frozenset(delegated)] = outcome
        self._stored.discard(frozenset(delegated))
        if self._path and is_new:
            line = json.dumps({"delegated": sorted(delegated), **asdict(outcome)})
            with writing(self._path), self._path.open("a+b") as file:
                file.seek(-1, os.SEEK_END)
                file.write(("" if file.read(1) == b"\n" else "\n").encode() + f"{line}\n".encode())
                file.flush()
                os.fsync(file.fileno())

    def _read(self, path: Path, timeout: float) -> None:
        first, *rest = path.read_bytes().split(b"\n")
        header = next(iter(_parsed([first])), {})
        if header.get("format") != _FORMAT:
            raise EttapError(f"{str(path)!r} exists, and is no journal. Choose another name.")
        if header.get("version") not in range(1, _VERSION + 1):
            raise EttapError(f"{str(path)!r} has a newer format version. Upgrade ettap.")
        if (header.get("search"), header.get("settings", self._search.settings)) != self._search:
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
    """One trial in a journal."""

    delegated: frozenset[str]


def _parsed(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """A search that was killed may have left half a line. That trial is made again."""
    for line in lines:
        with contextlib.suppress(ValueError):
            if isinstance(entry := json.loads(line), dict):
                yield entry
