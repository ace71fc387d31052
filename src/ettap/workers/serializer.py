"""The one serializer: for recordings, for kept builds, and for what a worker is sent.

Values are pickled, the user's code as it is in memory, so that it is never imported. The memory of
their tensors goes into a table beside the pickle, once, and is mapped when it is read.
"""

import contextlib
import copy
import io
import operator
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy
import torch
from executorch.exir.pass_base import ExportPass
from torch import Tensor, nn

from ettap._upstream import pickling
from ettap._upstream.essence import essence
from ettap.workers.users_code import are_users

_BY_VALUE = threading.Lock()
_LOCKS: dict[type, Any] = {type(make()): make for make in (threading.Lock, threading.RLock)}


def is_plain(tensor: Any) -> bool:
    """Whether this is a dense tensor on the CPU, which its memory and layout describe."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and not (tensor.is_quantized or tensor.is_conj())


def as_tensor(data: bytes | bytearray | memoryview) -> Tensor:
    """Bytes in the form that `write` stores without a pickle."""
    return torch.from_numpy(numpy.frombuffer(bytearray(data), numpy.uint8))


def memory_of(tensor: Tensor) -> Tensor:
    """All of its storage, as bytes."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class TensorTable:
    """The memory of the tensors in some pickles. It begins with that of `shared`."""

    def __init__(
        self,
        shared: Iterable[Tensor] = (),
        stored: Iterable[Tensor] = (),
        *,
        keeps_inputs: bool = True,
    ) -> None:
        """`keeps_inputs` says whether programs are pickled with their example inputs."""
        self.memory: list[Tensor] = []
        self._places: dict[tuple[int, int], int] = {}
        for tensor in filter(is_plain, shared):
            self.describe(tensor)
        self._shared = len(self.memory)
        self.memory += stored
        self.keeps_inputs = keeps_inputs

    @property
    def own(self) -> list[Tensor]:
        """What a reader that has the same `shared` still needs."""
        return self.memory[self._shared :]

    def describe(self, tensor: Tensor) -> tuple[Any, ...]:
        """As plain data, for `tensor`."""
        storage = tensor.untyped_storage()
        place = self._places.setdefault((storage.data_ptr(), storage.nbytes()), len(self.memory))
        if place == len(self.memory):
            self.memory.append(memory_of(tensor))
        kind = isinstance(tensor, nn.Parameter), str(tensor.dtype).removeprefix("torch.")
        return place, *kind, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()

    def tensor(self, place: int, is_parameter: bool, dtype: str, *layout: Any) -> Tensor:
        tensor = torch.empty(0, dtype=getattr(torch, dtype))
        tensor.set_(self.memory[place].untyped_storage(), *layout)
        return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor

    def dumps(self, value: Any) -> bytes:
        with _users_code_by_value(), io.BytesIO() as file:
            _Pickler(file, self).dump(value)
            return file.getvalue()

    def loads(self, data: Tensor) -> Any:
        """This runs whatever code the pickle holds."""

        def tensor(description: Any, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
            vars(made := self.tensor(*description)).update(attributes)
            return made.requires_grad_(requires_grad)

        stand_ins = {id(_tensor): tensor, **pickling.sparing_live_classes()}

        class Unpickler(pickle.Unpickler):
            """An unpickler that takes tensors from this table."""

            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return stand_ins.get(id(found), found)

        return Unpickler(io.BytesIO(data.numpy().data)).load()


def write(content: dict[str, Any], path: Path) -> None:
    """Plain data and tensors of bytes, as a zip file."""
    with path.open("wb") as file:
        torch.save(content, file)


def read(path: Path) -> Any:
    """What `write` wrote. No code is run."""
    return torch.load(path, weights_only=True, mmap=True)


def dump(
    value: Any, path: Path, shared: Sequence[Tensor] = (), *, keeps_inputs: bool = True
) -> None:
    """The tensors in `shared` are left out, and `load` must be given equal ones."""
    data = (table := TensorTable(shared, keeps_inputs=keeps_inputs)).dumps(value)
    write({"pickle": as_tensor(data), "memory": table.own}, path)


def load(path: Path, shared: Sequence[Tensor] = ()) -> Any:
    content = read(path)
    return TensorTable(shared, content["memory"]).loads(content["pickle"])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that knows exported programs, and leaves tensors' memory to a table."""

    def __init__(self, file: io.BytesIO, table: TensorTable) -> None:
        super().__init__(file, protocol=5)
        self._table = table

    def reducer_override(self, value: Any) -> Any:
        if is_plain(value):
            return _tensor, (self._table.describe(value), value.requires_grad, vars(value))
        if type(value) is torch.UntypedStorage and value.device.type == "cpu":
            whole = torch.empty(0, dtype=torch.uint8).set_(value)
            return operator.methodcaller("untyped_storage"), (whole,)
        if value is os.environ:  # It may hold secrets.
            return getattr, (os, "environ")
        if type(value) in _LOCKS:
            return _new_lock, (type(value).__name__,)
        if isinstance(value, io.IOBase) and (value.closed or value.writable()):
            return io.StringIO if isinstance(value, io.TextIOBase) else io.BytesIO, ()
        if isinstance(value, weakref.finalize):
            raise pickle.PicklingError("it holds a temporary file, or the like")
        is_program = isinstance(value, torch.export.ExportedProgram)
        if is_program and value.example_inputs is not None and not self._table.keeps_inputs:
            (bare := copy.copy(value)).example_inputs = None
            return bare.__reduce_ex__(5)
        if isinstance(value, ExportPass):
            return _fresh_pass, (type(value),), essence(value)
        return pickling.reduced(value) or super().reducer_override(value)


def _tensor(*description: Any) -> Any:
    raise NotImplementedError("`TensorTable.loads` puts its own function in place of this.")


def _new_lock(name: str) -> Any:
    return next(make() for kind, make in _LOCKS.items() if kind.__name__ == name)


def _fresh_pass(kind: type[ExportPass]) -> ExportPass:
    ExportPass.__init__(made := object.__new__(kind))
    return made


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
