"""A .pte, whatever form it is given in. Its weights are streamed, and never held twice."""

import hashlib
import io
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeAlias

from executorch.exir import ExecutorchProgramManager, schema

from ettap import _upstream
from ettap._files import StrPath, existing
from ettap.errors import EttapError, first_line

Program: TypeAlias = ExecutorchProgramManager | bytes | StrPath


def is_path(program: Program) -> bool:
    return isinstance(program, str) or hasattr(program, "__fspath__")


def write_pte(program: Program, sink: Any) -> None:
    """`sink` needs only `write`."""
    if isinstance(program, ExecutorchProgramManager):
        program.write_to_file(sink)
        return
    with _opened(program) as source:
        while chunk := source.read(2**20):
            sink.write(chunk)


def written_data(program: ExecutorchProgramManager, folder: Path) -> Path | None:
    """Write the program's .ptd, if it has one, into a folder that holds no other."""
    program.write_tensor_data_to_file(str(folder))
    files = list(folder.glob("*.ptd"))
    if len(files) > 1:
        raise EttapError("The runtime takes one .ptd file. Use one constant tag.")
    return files[0] if files else None


def fingerprint(program: Program) -> str:
    digest = hashlib.sha256()
    write_pte(program, SimpleNamespace(write=digest.update))
    return digest.hexdigest()


def emitted(program: Program) -> schema.Program:
    """The program's methods."""
    if isinstance(program, ExecutorchProgramManager):
        return program.executorch_program
    with _opened(program) as source:
        try:
            if source.read(6)[4:] != b"ET":
                raise ValueError("it does not start like one")
            source.seek(0)
            return _upstream.read_pte_head(source)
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
        return existing(Path(program), "program").open("rb")
    raise EttapError(
        f"Cannot run a {type(program).__name__}. Give a .pte, or what to_executorch returns."
    )
