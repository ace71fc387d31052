"""What kind of file this is, by its content, and which command takes that kind."""

import contextlib
import zipfile
from pathlib import Path
from typing import Literal

Kind = Literal[
    "program",
    "weights",
    "exported",
    "recording",
    "record",
    "etdump",
    "run",
    "report",
    "fix",
    "journal",
    "tensors",
    "script",
    "foreign",
]
"""Each is described in `KINDS`."""

KINDS: dict[Kind, tuple[str, str]] = {
    "program": (
        "a lowered program (.pte)",
        "`ettap diagnose MODEL --shipped FILE` judges it against its model, and `ettap diff FILE "
        "OTHER.pte --inputs X` compares it with another",
    ),
    "weights": ("the weights of a program (.ptd)", "Put it beside its .pte, under the same name"),
    "exported": ("an exported model (.pt2)", "`ettap diagnose FILE` takes it"),
    "recording": ("a recording of an export", "`ettap diagnose FILE` takes it"),
    "record": ("an ETRecord", "`ettap analyze FILE` takes it, with a run"),
    "etdump": ("an ETDump", "`ettap analyze RECORD --etdump FILE` takes it"),
    "run": ("the outputs of a run", "`ettap analyze RECORD --outputs FILE` takes it"),
    "report": ("a report", "`ettap show FILE` prints it"),
    "fix": ("a fix", "`ettap apply FILE -- COMMAND` takes it"),
    "journal": ("the journal of a search", "`--journal FILE` takes it"),
    "tensors": (
        "tensors or a checkpoint, as torch.save or NumPy writes them",
        "`--inputs FILE` takes inputs; a model is exported first, with torch.export.save",
    ),
    "script": ("a Python script", "`ettap diagnose -- python FILE` runs an export"),
    "foreign": ("a model for another runtime", "ettap starts from the model in PyTorch"),
}
"""What it is, and what to do with it."""

_HEAD = 4096
_AT_AN_OFFSET: list[tuple[int, bytes, Kind]] = [
    (4, b"ET1", "program"),
    (4, b"FT01", "weights"),
    (8, b"ED00", "etdump"),
    (0, b"\x93NUMPY", "tensors"),
    (4, b"TFL3", "foreign"),
    (0, b"GGUF", "foreign"),
]
_FORMATS: tuple[Kind, ...] = ("recording", "report", "fix", "journal", "run")
"""ettap's own say so in their first bytes."""
_IN_AN_ARCHIVE: dict[str, Kind] = {
    "ETRECORD_V0": "record",
    "archive_format": "exported",
    "data.pkl": "tensors",
    ".npy": "tensors",
}
_BY_SUFFIX: dict[str, Kind] = {".py": "script", ".onnx": "foreign", ".mlmodel": "foreign"}


def kind_of(file: Path) -> Kind | None:
    """None if ettap does not know it, or it is too damaged to tell."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), file.open("rb") as opened:
        head = opened.read(_HEAD)
        for offset, mark, kind in _AT_AN_OFFSET:
            if head.startswith(mark, offset):
                return kind
        if head.startswith(b"PK") and b"ettap-recording" not in head[:256]:
            names = zipfile.ZipFile(opened).namelist()
            ends = (end for end in _IN_AN_ARCHIVE if any(name.endswith(end) for name in names))
            return _IN_AN_ARCHIVE.get(next(ends, ""))
        if by_suffix := _BY_SUFFIX.get(file.suffix.lower()):
            return by_suffix
        text = head[:256].replace(b"\0", b"")  # A shell may have saved JSON as UTF-16.
        return next((kind for kind in _FORMATS if f"ettap-{kind}".encode() in text), None)
    return None
