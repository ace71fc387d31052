"""A .pte, whatever form it is given in. Its weights are streamed, and never held twice."""

import hashlib
import io
import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeAlias

import torch
from executorch.exir import schema

from ettap import _upstream
from ettap._files import StrPath, existing, scratch
from ettap._upstream.pte_header import read_pte_head
from ettap.errors import EttapError, first_line
from ettap.etrecord.facts import LoweredProgram, LoweringFacts, StoredProgram

Program: TypeAlias = LoweredProgram | bytes | StrPath


def is_path(program: Program) -> bool:
    return isinstance(program, str) or hasattr(program, "__fspath__")


def write_pte(program: Program, sink: Any) -> None:
    """`sink` needs only `write`."""
    if isinstance(program, LoweredProgram):
        program.write_to_file(sink)
        return
    with _opened(program) as source:
        while chunk := source.read(2**20):
            sink.write(chunk)


def written_data(
    program: Program, folder: Path, given: StrPath | Sequence[StrPath] | None = None
) -> Path | None:
    """The program's weights as one .ptd, which every runtime takes, in a folder that has no other.

    Of a .pte they are in the `given` files, or by default in one of the same name beside it.
    """
    if given is None and isinstance(program, LoweredProgram):
        program.write_tensor_data_to_file(str(folder))
        files = sorted(folder.glob("*.ptd"))
    elif given is None:
        beside = [Path(program).with_suffix(".ptd")] if is_path(program) else []  # type: ignore[arg-type]
        files = list(filter(Path.is_file, beside))
    else:
        paths = given if isinstance(given, list | tuple) else [given]
        files = [existing(path, "data file", kinds=["weights"]) for path in paths]  # type: ignore[arg-type]
    if not files:
        return None
    place = folder / "model.ptd"
    if files[1:]:
        try:
            _upstream.join_ptd_files(files, place)
        except Exception as error:
            raise EttapError(
                f"The data files cannot be joined ({first_line(error)}). Give whole .ptd files."
            ) from error
    elif files[0].parent == folder:
        files[0].replace(place)
    else:
        shutil.copyfile(files[0], place)
    return place


def size_of(program: Program) -> int:
    """In bytes, with the weights that it keeps in a .ptd."""
    sizes: list[int] = []
    write_pte(program, SimpleNamespace(write=lambda chunk: sizes.append(len(chunk))))
    with scratch() as folder:
        return sum(sizes) + (data.stat().st_size if (data := written_data(program, folder)) else 0)


def fingerprint(program: Program) -> str:
    digest = hashlib.sha256()
    write_pte(program, SimpleNamespace(write=digest.update))
    return digest.hexdigest()


def stored(program: LoweredProgram) -> StoredProgram:
    if isinstance(program, StoredProgram):
        return program
    with scratch() as folder:
        write_pte(program, SimpleNamespace(write=(pte := bytearray()).extend))
        ptd = (file := written_data(program, folder)) and bytearray(file.read_bytes())
    return StoredProgram(
        torch.frombuffer(pte, dtype=torch.uint8),
        torch.frombuffer(ptd, dtype=torch.uint8) if ptd else None,
        {name: LoweringFacts(program, name).stored() for name in program.methods},
    )


def emitted(program: Program) -> schema.Program:
    """The program's methods."""
    if isinstance(program, LoweredProgram):
        return program.executorch_program
    with _opened(program) as source:
        try:
            if source.read(6)[4:] != b"ET":
                raise ValueError("it does not start like one")
            source.seek(0)
            return read_pte_head(source)
        except Exception as error:
            name = repr(str(program)) if is_path(program) else "These bytes"
            raise EttapError(
                f"{name} cannot be read as an ExecuTorch program ({first_line(error)}). "
                "Give a whole .pte file."
            ) from error


def _opened(program: Any) -> BinaryIO:
    if isinstance(program, bytes | bytearray):
        return io.BytesIO(program)
    if is_path(program):
        return existing(Path(program), "program", kinds=["program"]).open("rb")
    raise EttapError(
        f"Cannot run a {type(program).__name__}. Give a .pte, or what to_executorch returns."
    )


class Payloads:
    """What the delegates of a .pte are loaded from."""

    def __init__(self, pte: Path) -> None:
        with pte.open("rb") as file:
            self._pte, self.program, self._base = pte, read_pte_head(file), file.tell()

    def of(self, delegate: schema.BackendDelegate) -> bytes:
        if delegate.processed.location == schema.DataLocation.INLINE:
            return bytes(self.program.backend_delegate_data[delegate.processed.index].data)
        return self._segment(delegate.processed.index)

    def named(self, key: str) -> bytes:
        entries = (item for item in self.program.named_data or () if item.key == key)
        return self._segment(next(entries).segment_index)

    def constants(self) -> Iterator[bytes]:
        """The weights of its portable kernels."""
        if (place := self.program.constant_segment) and place.offsets[1:]:
            data = self._segment(place.segment_index)
            ends = itertools.pairwise([*place.offsets[1:], len(data)])
            yield from (data[start:stop].rstrip(b"\0") for start, stop in ends)

    def _segment(self, index: int) -> bytes:
        with self._pte.open("rb") as file:
            file.seek(self._base + self.program.segments[index].offset)
            return file.read(self.program.segments[index].size)
