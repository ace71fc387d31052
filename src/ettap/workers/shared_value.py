"""A value for workers, with all else of this process that can decide how a model is lowered.

That is: the libraries that are loaded, and the user's own backends, operators and patches.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails

from ettap._files import is_out_of_space, scratch
from ettap._upstream import pickling
from ettap.errors import first_line
from ettap.workers import serializer
from ettap.workers.imports import WorkerImports
from ettap.workers.users_code import PYTHON_KERNELS, is_users, patched, patches_in_place


class NotSentError(Exception):
    """A value cannot be pickled, or a worker cannot read it."""


def users_operators() -> pickling.PythonOperators:
    return pickling.PythonOperators(PYTHON_KERNELS, is_users)


def users_backends() -> list[type]:
    """ExecuTorch finds a backend by its name, among the classes that are alive."""
    return list(filter(is_users, BackendDetails.__subclasses__()))


class SharedValue:
    """A value in a file, whose tensors all workers map. Pickled, it takes the bytes along."""

    def __init__(self, write: Callable[[Path], object], imports: WorkerImports) -> None:
        with contextlib.ExitStack() as stack:
            self.path, self.imports = stack.enter_context(scratch()) / "value", imports
            write(self.path)
            weakref.finalize(self, stack.pop_all().close)

    @staticmethod
    def of(value: Any, partitioners: Sequence[type]) -> "SharedValue":
        def write(path: Path) -> None:
            try:
                serializer.dump(
                    (users_operators(), users_backends(), patches_in_place(), value), path
                )
            except Exception as error:
                if is_out_of_space(error):
                    raise
                raise NotSentError(first_line(error)) from error

        return SharedValue(write, WorkerImports.of_this_process(partitioners))

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.path.read_bytes(), self.imports)


def _received(data: bytes, imports: WorkerImports) -> SharedValue:
    return SharedValue(lambda path: path.write_bytes(data), imports)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """In the worker. The user's patches hold inside the block."""
    with contextlib.ExitStack() as stack:
        try:
            _, _backends, patches, value = serializer.load(path)
            stack.enter_context(patched(patches))
        except Exception as error:
            raise NotSentError(first_line(error)) from error
        yield value
