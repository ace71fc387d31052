"""A digest of all that a value is made of, the same in every process."""

import ctypes
import hashlib
import sys
import types
from collections.abc import Collection, Mapping, Set
from enum import Enum
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from ettap import _upstream
from ettap._upstream import pytree
from ettap._upstream.essence import essence, is_users_operator
from ettap.errors import first_line

_BY_REPR = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_SEQUENCES = {tuple, list, torch.Size}


class UnhashableError(Exception):
    """Not all that decides a build can be seen."""


def memory_of(storage: UntypedStorage) -> memoryview:
    """NumPy's view would leave the user's storage unable to be resized."""
    size = storage.nbytes()
    return memoryview((ctypes.c_char * size).from_address(storage.data_ptr()) if size else b"")


class ContentHash:
    """Code counts by its name, so it must be from `packages`: other code could read anything.

    Attributes:
        shared: The weights' memory, and the classes of inputs and outputs, as they were met. Values
            of one identity have them in the same order.
    """

    def __init__(self, packages: Collection[str]) -> None:
        self.shared: list[Any] = []
        self._packages = {*packages, *sys.stdlib_module_names, "sympy", "numpy"}
        self._digest = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}

    def __str__(self) -> str:
        return self._digest.hexdigest()

    def with_(self, value: Any) -> "ContentHash":
        """Of all so far, and `value`."""
        more = ContentHash(self._packages)
        more.shared, more._digest, more._seen = [*self.shared], self._digest.copy(), {**self._seen}
        try:
            more._add(value)
        except UnhashableError:
            raise
        except Exception as error:
            raise UnhashableError(first_line(error)) from error
        return more

    def _say(self, *words: Any) -> None:
        self._digest.update(repr(words).encode("utf-8", "surrogatepass"))

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _BY_REPR:
            self._say(value)
        elif kind in _SEQUENCES:
            self._say(kind.__name__, len(value))
            for item in value:
                self._add(item)
        elif id(value) in self._seen:
            self._say("as before", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value  # Alive, so its id is not used again.
            self._add(self._parts(value))

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return "dict", list(value.items())
        if kind is UntypedStorage and value.device.type == "cpu":
            self.shared.append(value)
            return "memory", hashlib.sha256(memory_of(value)).digest()
        if is_users_operator(value):
            raise UnhashableError(f"the operator {value} takes part")
        if isinstance(value, pytree.TreeSpec):
            for part in (p for p in essence(value) if isinstance(p, type)):
                self._share_class(part)
        if (parts := essence(value)) is not None:
            return kind, parts
        if isinstance(value, Enum):
            return kind, value.name
        if isinstance(value, type | types.BuiltinFunctionType):
            return self._own(value.__module__), value.__qualname__
        if isinstance(value, types.FunctionType):
            home, code = self._own(value.__globals__.get("__name__")), value.__code__
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            place = home, code.co_qualname, code.co_firstlineno, code.co_code
            return place, cells, value.__defaults__, value.__kwdefaults__
        if isinstance(value, types.ModuleType):
            return self._own(value.__name__)
        if isinstance(value, Set):
            return kind, sorted(str(ContentHash(self._packages).with_(item)) for item in value)
        if kind in (Tensor, nn.Parameter) and value.is_cpu and not value.is_quantized:
            layout = value.shape, value.stride(), value.storage_offset(), value.dtype
            flags = value.requires_grad, value.is_conj(), value.is_neg()
            return kind, value.untyped_storage(), layout, flags, vars(value)
        if isinstance(value, Mapping):
            return kind, list(value.items()), getattr(value, "__dict__", None)
        if isinstance(reduced := _upstream.reduced(value) or value.__reduce_ex__(4), str):
            return kind, reduced
        return kind, reduced[:3], [list(items or ()) for items in reduced[3:5]]

    def _share_class(self, kind: type) -> None:
        """A graph is flat, so a class of the user's inputs and outputs is only a label to it."""
        if id(kind) not in self._seen:
            self._seen[id(kind)] = len(self._seen), kind
            self._say(kind.__module__, kind.__qualname__, getattr(kind, "_fields", ()))
            self.shared.append(kind)

    def _own(self, module: Any) -> str:
        if str(module).partition(".")[0] not in self._packages:
            raise UnhashableError(f"code from {module} takes part")
        return str(module)
