"""The user's code, as the command line names it."""

import importlib
import os
import sys
import sysconfig
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from ettap._files import existing
from ettap.errors import EttapError, first_line

_folders: list[Path] = []
"""Those that code was loaded from."""


def has_loaded_users_code() -> bool:
    return bool(_folders)


def load_attribute(name: str) -> Any:
    """`package.module:attribute`, or `path/to/file.py:attribute`."""
    where, _, attribute = name.rpartition(":")
    if not where:
        raise EttapError(f"{name!r} names no function. Write package.module:name or file.py:name.")
    file = existing(where, "Python file").resolve() if where.endswith(".py") else None
    _look_first_in(file.parent if file else Path.cwd())
    try:
        return getattr(_module_in(file) if file else importlib.import_module(where), attribute)
    except (Exception, SystemExit) as error:
        raise EttapError(
            f"{name!r} cannot be imported ({first_line(error)}). Check the name, and the folder "
            "that you are in."
        ) from error


def _look_first_in(folder: Path) -> None:
    """After the standard library, which torch needs. Namesakes from other folders are forgotten."""
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        homes = (other / top for other in _folders if other != folder)
        is_anothers = isinstance(file, str) and any(
            file.startswith((f"{home}.", f"{home}{os.sep}")) for home in homes
        )
        if is_anothers and PathFinder.find_spec(top, [str(folder)]):
            del sys.modules[name]
    _folders.append(folder)
    standard = sysconfig.get_path("stdlib")
    after = max((i + 1 for i, entry in enumerate(sys.path) if entry == standard), default=0)
    sys.path.insert(after, str(folder))
    importlib.invalidate_caches()


def _module_in(file: Path) -> ModuleType:
    """Under the file's own name if that is free, so that its neighbours share the module."""
    name = file.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(file):
            return sys.modules[name]
        name += "_"
    spec = spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
