"""Programs as bytes, without the weights that their reader has already."""

import copy
import pickle
import weakref
from collections.abc import Sequence
from typing import IO, Any

import cloudpickle
import torch
from executorch.exir.pass_base import ExportPass
from torch import Tensor, UntypedStorage, nn
from torch.export import ExportedProgram

from ettap import _upstream
from ettap._upstream.essence import essence
from ettap.lowering.content_hash import memory_of


def dump(value: Any, file: IO[bytes], shared: Sequence[Any] = ()) -> None:
    """Of each object in `shared`, only its place is written."""
    _Pickler(file, shared).dump(value)


def load(file: IO[bytes], shared: Sequence[Any] = ()) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return shared.__getitem__ if found is _shared else found

    return Unpickler(file).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], shared: Sequence[Any]) -> None:
        super().__init__(file, protocol=5)
        self._places = {id(each): place for place, each in enumerate(shared)}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._places:
            return _shared, (self._places[id(value)],)
        if isinstance(value, weakref.finalize):
            raise pickle.PicklingError("it holds a temporary file, or the like")
        if type(value) is UntypedStorage and value.device.type == "cpu":
            return _storage, (pickle.PickleBuffer(memory_of(value)),)
        if type(value) in (Tensor, nn.Parameter) and value.is_cpu and _is_plain(value):
            place = value.untyped_storage(), value.storage_offset(), value.shape, value.stride()
            return _tensor, (type(value), value.dtype, place, value.requires_grad, vars(value))
        if isinstance(value, ExportedProgram) and value.example_inputs is not None:
            (bare := copy.copy(value)).example_inputs = None  # The user's data is not kept.
            return bare.__reduce_ex__(5)
        if isinstance(value, ExportPass):
            return _pass, (type(value),), essence(value)
        return _upstream.reduced(value) or super().reducer_override(value)


def _is_plain(tensor: Tensor) -> bool:
    return not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _shared(place: int) -> Any:
    raise NotImplementedError("`load` puts the shared object in place of this call.")


def _pass(kind: type[ExportPass]) -> ExportPass:
    """As before its first call."""
    ExportPass.__init__(made := object.__new__(kind))
    return made


def _storage(data: bytearray) -> UntypedStorage:
    """A copy, which can be resized as any other."""
    flat = torch.frombuffer(data, dtype=torch.uint8).clone() if data else torch.empty(0)
    return flat.untyped_storage()


def _tensor(kind: type, dtype: torch.dtype, place: Any, requires_grad: bool, names: Any) -> Tensor:
    tensor = torch.empty(0, dtype=dtype).set_(*place)
    tensor = nn.Parameter(tensor, False) if kind is nn.Parameter else tensor
    vars(tensor).update(names)
    return tensor.requires_grad_(requires_grad)
