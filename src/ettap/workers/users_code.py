"""Which code is the user's own, and where it may stand in place of a library's."""

import functools
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

PATCHABLE = ("executorch", "torchao", "coremltools", "ettap")
LIBRARIES = (*PATCHABLE, "torch")


def attributes_of(name: str, module: Any) -> Iterator[tuple[Any, str, Any]]:
    """The owner, name and value of each of a module's globals, and of its classes' attributes."""
    if type(module) is types.ModuleType:
        classes = (value for value in vars(module).values() if issubclass(type(value), type))
        for owner in [module, *(each for each in classes if each.__module__ == name)]:
            yield from ((owner, *item) for item in list(vars(owner).items()))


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
