"""A value for a worker, with all else of this process that can decide how a model is lowered.

That is: the libraries that are loaded, the user's own backends, and what the user's code has put in
place of a library's functions. The user's code travels as it is in memory, and is never imported.
"""

import contextlib
import functools
import importlib
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import cloudpickle
import torch
from executorch.exir import to_edge
from executorch.exir.backend.backend_details import BackendDetails

from ettap import _upstream
from ettap._files import is_out_of_space, scratch
from ettap.backends import backend_named, known_backends
from ettap.errors import first_line
from ettap.workers.users_code import (
    LIBRARIES,
    PATCHABLE,
    are_users,
    attributes_of,
    is_users,
)

# Importing one of these may start threads, or reach the network.
_ONLY_IF_USED = ("executorch.backends.", "executorch.examples.", "coremltools")
_BY_VALUE = threading.Lock()


class NotSentError(Exception):
    """A worker cannot have the value."""


@dataclass(frozen=True)
class WorkerImports:
    """Call it in the worker, before the parcel is opened."""

    blocked: Sequence[str]
    libraries: Sequence[str]
    modules: Sequence[str]
    backends: Sequence[str] = ()
    """Those that can lower in any process, by name."""

    @staticmethod
    def of_this_process(partitioners: Sequence[type]) -> "WorkerImports":
        loaded, homes = dict(sys.modules), (b.__module__ for p in partitioners for b in p.__mro__)
        used = {".".join(name.split(".")[:3]) for name in homes}
        modules = [
            name
            for name, module in loaded.items()
            if name.partition(".")[0] in LIBRARIES and module and vars(module).get("__spec__")
            if name.startswith(tuple(used)) or not name.startswith(_ONLY_IF_USED)
        ]
        blocked = [name for name, module in loaded.items() if module is None]
        backends = [
            backend.name
            for backend in known_backends()
            if backend.lowered_by and any(backend.lowered_by[0].startswith(home) for home in used)
        ]
        return WorkerImports(
            blocked, sorted(map(str, torch.ops.loaded_libraries)), modules, backends
        )

    def __call__(self) -> None:
        """What is missing here shows when the parcel is opened."""
        for name in self.blocked:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        for name in self.modules:
            if name not in sys.modules and not name.startswith(_ONLY_IF_USED):
                _tried(importlib.import_module, name)
        for library in sorted({*self.libraries} - set(map(str, torch.ops.loaded_libraries))):
            _tried(torch.ops.load_library, library)
        for name in self.modules:
            _tried(importlib.import_module, name)
        _warm_up()
        for name in self.backends:
            _tried(_warm_up_backend, name)


def _tried(load: Callable[[str], object], name: str) -> None:
    with contextlib.suppress(Exception):
        load(name)


@functools.cache
def _warm_up() -> None:
    """The first lowering fills many tables."""
    torch.set_num_threads(1)
    if tqdm := sys.modules.get("tqdm"):  # Or it would start a thread, and the worker not fork.
        tqdm.tqdm.monitor_interval = 0
    to_edge(torch.export.export(torch.nn.Tanh(), (torch.ones(1),))).to_executorch()


@functools.cache
def _warm_up_backend(name: str) -> None:
    """Its passes export their patterns once in a process. Each fork would do that again."""
    backend, program = backend_named(name), torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    backend.set_up()
    if backend.partitioner:
        backend.lower({"forward": program}, [backend.partitioner(False)], None, None)


class SharedValue:
    """Kept in a file, whose tensors all workers map. Pickled, it takes the bytes along."""

    def __init__(self, write: Callable[[Any], object], imports: WorkerImports) -> None:
        with contextlib.ExitStack() as stack:
            self.path, self.imports = stack.enter_context(scratch()) / "parcel", imports
            with self.path.open("wb") as file:
                write(file)
            weakref.finalize(self, stack.pop_all().close)

    @staticmethod
    def of(value: Any, partitioners: Sequence[type]) -> "SharedValue":
        return SharedValue(
            functools.partial(_pack, value), WorkerImports.of_this_process(partitioners)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.path.read_bytes(), self.imports)


def _received(data: bytes, imports: WorkerImports) -> SharedValue:
    return SharedValue(lambda file: file.write(data), imports)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """In the worker. The user's patches hold inside the block."""
    with contextlib.ExitStack() as stack:
        try:
            value, patches, _backends = torch.load(path, weights_only=False, mmap=True)
            for owner, name, replacement in patches:
                stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        except Exception as error:
            raise NotSentError(first_line(error)) from error
        yield value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return _upstream.reduced(value) or super().reducer_override(value)


def _pack(value: Any, file: Any) -> None:
    pickling: Any = types.SimpleNamespace(__name__=__name__, Pickler=_Pickler)
    # ExecuTorch finds a backend among these by its name.
    backends = [each for each in BackendDetails.__subclasses__() if is_users(each)]
    try:
        with _users_code_by_value():
            torch.save((value, list(_patches()), backends), file, pickling, pickle_protocol=4)
    except Exception as error:
        if is_out_of_space(error):
            raise
        raise NotSentError(first_line(error)) from error


@contextlib.contextmanager
def _users_code_by_value() -> Iterator[None]:
    with _BY_VALUE, contextlib.ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()):
            is_new = type(module) is types.ModuleType and name not in registered
            if is_new and are_users(vars(module)) and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _patches() -> Iterator[tuple[Any, str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in PATCHABLE:
            yield from (item for item in attributes_of(name, module) if is_users(item[2]))
