"""A digest of all that a value is made of, the same in every process."""

import ctypes
import hashlib
import sys
import types
from collections.abc import Collection, Iterable, Mapping, Set
from enum import Enum
from typing import Any

import torch
from torch import UntypedStorage

from ettap._upstream import pickling, pytree
from ettap._upstream.essence import essence, is_users_operator
from ettap.errors import first_line
from ettap.workers.serializer import is_plain

_BY_REPR = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_SEQUENCES = {tuple, list, torch.Size}


class UnhashableError(Exception):
    """A value cannot be hashed, since not all that it depends on can be seen."""


class ContentHash:
    """A running digest. Code counts by its name, so it must be from `packages`.

    Other code could read anything, such as a file or the clock.
    """

    def __init__(self, packages: Collection[str], known: Iterable[Any] = ()) -> None:
        """The objects in `known` count by their position there, and are not looked into."""
        self._packages = {*packages, *sys.stdlib_module_names, "sympy", "numpy"}
        self._digest = hashlib.sha256()
        self._seen = {id(each): (position, each) for position, each in enumerate(known)}

    def __str__(self) -> str:
        return self._digest.hexdigest()

    def with_(self, value: Any) -> "ContentHash":
        """Of all so far, and `value`."""
        more = ContentHash(self._packages)
        more._digest, more._seen = self._digest.copy(), {**self._seen}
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
            memory = (ctypes.c_char * value.nbytes()).from_address(value.data_ptr())
            return "memory", hashlib.sha256(memory if value.nbytes() else b"").digest()
        if is_users_operator(value):
            raise UnhashableError(f"the operator {value} takes part")
        if isinstance(value, pytree.TreeSpec):
            for part in (p for p in essence(value) if isinstance(p, type)):
                self._add_label(part)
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
        if is_plain(value):
            layout = value.shape, value.stride(), value.storage_offset(), value.dtype
            flags = value.requires_grad, value.is_neg()
            return kind, value.untyped_storage(), layout, flags, vars(value)
        if isinstance(value, Mapping):
            return kind, list(value.items()), getattr(value, "__dict__", None)
        if isinstance(reduced := pickling.reduced(value) or value.__reduce_ex__(4), str):
            return kind, reduced
        return kind, reduced[:3], [list(items or ()) for items in reduced[3:5]]

    def _add_label(self, kind: type) -> None:
        """A graph is flat, so a class of the user's inputs and outputs is only a label to it."""
        if id(kind) not in self._seen:
            self._seen[id(kind)] = len(self._seen), kind
            self._say(kind.__module__, kind.__qualname__, getattr(kind, "_fields", ()))

    def _own(self, module: Any) -> str:
        if str(module).partition(".")[0] not in self._packages:
            raise UnhashableError(f"code from {module} takes part")
        return str(module)
