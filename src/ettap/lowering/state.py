"""What a module holds, as text that is the same in each process that has not changed it."""

import dataclasses
import functools
import re
import sys
import types
from collections.abc import Iterable
from enum import Enum
from typing import Any

import torch

from ettap._upstream.essence import WORKING_STATE
from ettap.lowering.content_hash import UnhashableError
from ettap.workers.users_code import attributes_of, is_users

_WORKING = re.compile("cache|counter$|_count$|_stack$|_syms$", re.IGNORECASE)
_BACKENDS = "executorch.backends."
_PLAIN = (bool, int, float, str, bytes, Enum, torch.dtype, types.NoneType)
_DEPTH = 6


class Reader:
    """For one moment. Raises `UnhashableError` where it meets the user's code."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[str, Any]] = {}

    def state(self, name: str, module: Any) -> list[tuple[str, str, str]]:
        found, home = [], getattr(module, "__dict__", None)
        for owner, key, value in attributes_of(name, module):
            if type(value) is types.FunctionType and value.__globals__ is home:  # As most are.
                found.append((owner.__name__, key, _place(value)))
            elif _is_set(key, value):
                found.append((owner.__name__, key, self._text(value, _DEPTH)))
        return found

    def _text(self, value: Any, depth: int) -> str:
        if issubclass(kind := type(value), _PLAIN):
            return repr(value)
        if (known := self._known.get((id(value), depth))) is None:
            if is_users(value) or (kind is not type and is_users(kind)):
                raise UnhashableError(f"a library has been given {value!r}")
            name, parts = _made_of(value)
            inside = [self._text(part, depth - 1) for part in parts] if depth else []
            text = f"{name}{inside if issubclass(kind, list | tuple) else sorted(inside)}"
            known = self._known[id(value), depth] = text, value  # Or its id may be used again.
        return known[0]


def _is_set(name: str, value: Any) -> bool:
    """Whether it is one that a user could set, and not one that changes with any use."""
    if callable(value):
        return True
    is_working = name.startswith("__") or _WORKING.search(name) or name in WORKING_STATE
    return not is_working and not issubclass(type(value), types.ModuleType)


def _place(function: types.FunctionType) -> str:
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


def _made_of(value: Any) -> tuple[str, Iterable[Any]]:
    if (kind := type(value)) is types.FunctionType:
        return _place(value), ()
    if issubclass(kind, type):
        name, home = f"{value.__module__}.{value.__qualname__}", sys.modules.get(value.__module__)
        # XNNPACK's node visitors, for one, are held by their registry and not by their modules.
        is_unlisted = name.startswith(_BACKENDS) and getattr(home, value.__name__, 0) is not value
        return name, [item for item in vars(value).items() if _is_set(*item)] if is_unlisted else ()
    if "Overload" in kind.__name__:
        return str(getattr(value, "__name__", "")), ()
    parts: Iterable[Any] = ()
    if kind in (staticmethod, classmethod, types.MethodType):
        parts = [value.__func__]
    elif kind is property:
        parts = [value.fget, value.fset]
    elif kind is functools.partial:
        parts = [value.func, value.args, value.keywords]
    elif issubclass(kind, dict):
        parts = dict.items(value)
    elif issubclass(kind, list | tuple | set | frozenset):
        parts = value
    elif dataclasses.is_dataclass(kind) or kind.__module__.startswith(_BACKENDS):
        parts = [object.__getstate__(value)]
    return kind.__name__, parts
