"""The format of a recording: what `serializer.write` stores, as plain data and tensors of bytes.

Bytes are such tensors. Any other tensor is a description from `TensorTable`, which points into
`StoredLowering.memory`, so that the weights are there once. A field that is added needs a default.
"""

import contextlib
import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ettap.errors import Stage

FORMAT, VERSION = "ettap-recording", 1
SUFFIX = ".ettap"
NOTHING_LOWERED = "Nothing was lowered: to_executorch and to_backend were not called."
_HEAD = 256

Bytes = Any
Description = tuple[Any, ...]


def is_recording(path: Any) -> bool:
    """Whether this names a file that is one, or was meant to be. It imports no torch."""
    is_path = isinstance(path, str | os.PathLike)
    return is_path and (Path(path).suffix.lower() == SUFFIX or has_the_mark(Path(path)))


def has_the_mark(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") if path.is_file() else io.BytesIO() as file:
        return (head := file.read(_HEAD)).startswith(b"PK") and FORMAT.encode() in head
    return False


@dataclass(frozen=True)
class StoredFailure:
    """A lowering's or a build's failure: a `StageError`, as data."""

    message: str
    stage: Stage
    said: str
    site: Any = None
    """An `ErrorSite`, as lists."""


@dataclass(frozen=True)
class StoredGraph:
    """A .pt2 or an ETRecord, whose plain weights are empty."""

    file: Bytes
    weights: dict[str, Description]


@dataclass(frozen=True)
class StoredPte:
    """A program's bytes and facts: a `StoredProgram`, as data."""

    pte: Bytes
    ptd: Bytes
    facts: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class StoredTapped:
    """A tapped build: a `TappedProgram`, as data."""

    program: StoredPte
    manifest: dict[str, Any]
    etrecord: StoredGraph | None
    asked: list[str]
    settled: list[str]
    spared: list[str]
    budget: int
    notices: list[str]


@dataclass(frozen=True)
class StoredMethod:
    """The data of one method. A call is a list of descriptions and plain values."""

    backends: list[str]
    """The id of each partitioner's."""
    exported: StoredGraph | None
    float_model: StoredGraph | None
    example: list[Any] | None
    calls: list[list[Any]]
    module_calls: list[list[Any]]
    module_outputs: list[list[Any]]
    buffer_addresses: dict[str, int]
    notes: list[str]
    tapped: StoredTapped | None = None
    tapped_failure: StoredFailure | None = None


@dataclass(frozen=True)
class StoredLowering:
    """One lowering: its data, and the code that lowers it again."""

    description: str
    number: int = 0
    error: str = ""
    """Why nothing can be asked of it, if so."""
    program: StoredPte | None = None
    failure: StoredFailure | None = None
    methods: dict[str, StoredMethod] = field(default_factory=dict)
    constants: dict[str, int] = field(default_factory=dict)
    """Those of its constant methods that are integers."""
    shares_buffers: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    """Of Python and the libraries. The code is read only with the same."""
    code: dict[str, Bytes] = field(default_factory=dict)
    """Pickles, by section."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why a section could not be pickled."""
    signature: str = ""
    """An HMAC of the code, with the key of the account that wrote it."""
    memory: list[Bytes] = field(default_factory=list)
