"""Which code is the user's own, and where it stands in place of a library's."""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

PATCHABLE = ("executorch", "torchao", "coremltools", "ettap")
LIBRARIES = (*PATCHABLE, "torch")
_WITH_REGISTRIES = "executorch.backends."

PYTHON_KERNELS: dict[str, dict[str, Any]] = {}
"""The user's functions that were seen to be registered for an operator, by dispatch key."""


class Patch(NamedTuple):
    """Code of the user's that stands in a library's module, class or registry."""

    module: str
    path: tuple[Any, ...]
    """From the module to the place. A step into a dict is a key, and any other an attribute."""
    value: Any


def patches_in_place() -> list[Patch]:
    found: list[Patch] = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in PATCHABLE and type(module) is types.ModuleType:
            found += (
                Patch(name, *each) for each in _places_in(name, module) if _is_patch(name, *each)
            )
    return found


def _places_in(name: str, module: types.ModuleType) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Its globals, the entries of a backend's registries, and the attributes of their classes."""

    def with_attributes(path: tuple[Any, ...], value: Any, is_its_own: bool) -> Iterator[Any]:
        yield path, value
        if is_its_own and not is_users(value):
            yield from (((*path, key), each) for key, each in list(vars(value).items()))

    for key, value in list(vars(module).items()):
        is_class = issubclass(type(value), type)
        yield from with_attributes((key,), value, is_class and value.__module__ == name)
        if type(value) is dict and name.startswith(_WITH_REGISTRIES) and key != "__builtins__":
            for entry, each in list(value.items()):
                yield from with_attributes((key, entry), each, type(each) is type)


def _is_patch(module: str, path: tuple[Any, ...], value: Any) -> bool:
    """An installed package may patch ExecuTorch too, with a closure that no import restores."""
    function = value.__func__ if type(value) in (staticmethod, classmethod) else value
    if is_users(value) or type(function) is not types.FunctionType or not function.__closure__:
        return is_users(value)
    home = str(function.__globals__.get("__name__")).partition(".")[0]
    is_decorators = "__wrapped__" in vars(function) or str(path[-1]).startswith("__")
    is_foreign = home not in LIBRARIES and home not in sys.stdlib_module_names
    return module.startswith("executorch") and is_foreign and not is_decorators


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, (*steps, last), value in patches:
            owner: Any = importlib.import_module(module)
            for step in steps:
                owner = owner[step] if isinstance(owner, dict) else getattr(owner, step)
            if isinstance(owner, dict):
                stack.enter_context(mock.patch.dict(owner, {last: value}))
            else:
                stack.enter_context(mock.patch.object(owner, last, value, create=True))
        yield


def is_users(value: Any) -> bool:
    if type(value) in (staticmethod, classmethod, types.MethodType):
        return is_users(value.__func__)
    if type(value) is types.FunctionType:
        return are_users(value.__globals__)
    if issubclass(type(value), type):
        if module := sys.modules.get(value.__module__):
            return are_users(vars(module))
        return any(is_users(each) for each in vars(value).values() if not isinstance(each, type))
    return issubclass(type(value), mock.NonCallableMock)


def are_users(names: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a script, or of a module that was not installed."""
    return _is_users_module(str(names.get("__name__")), str(names.get("__file__")))


@functools.cache
def _is_users_module(name: str, file: str) -> bool:
    if (package := name.partition(".")[0]) == "__main__":
        return True
    if package in LIBRARIES or package in sys.stdlib_module_names:
        return False
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return file.endswith(".py") and not is_installed


def installed_homes_of(classes: Iterable[type]) -> list[str]:
    """The modules that unpickling these classes would import."""
    return sorted({each.__module__ for each in classes if not is_users(each)} & sys.modules.keys())
