"""The libraries that lower a model: their files, and what this process has made of them."""

import hashlib
import os
import platform
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from importlib import import_module
from typing import Any

import psutil
import torch

from ettap._upstream.essence import FILLED_IN_LATE, TRACING
from ettap.lowering.content_hash import UnhashableError
from ettap.lowering.state import Reader

PACKAGES = ("torch", "torchao", "executorch", "ettap")
_OURS = ("ettap.passes", "ettap.backends", "ettap.partitioner_wrappers", "ettap.lowering")
_LOWERING = (
    *("executorch.exir", "executorch.backends.transforms", "executorch.extension.flat_tensor"),
    *(*_OURS[:-1], "ettap._upstream"),
)
"""Any change to these tells one build from another."""
_AROUND_IT = ("executorch", "torchao", "ettap", *TRACING)
"""These are only searched for the user's code."""
_NOT_READ = ("__pycache__", "include")
_OF_THE_SHELL = re.compile(r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|PYTEST_.*|ETTAP_(PROCESS|CACHE)_.*")


def packages_of(modules: Collection[str]) -> list[str]:
    return sorted({*PACKAGES, *(name.partition(".")[0] for name in modules)})


class Libraries:
    """As they are while one job lasts."""

    def __init__(self, of_the_backends: Collection[str]) -> None:
        self._packages = packages_of(of_the_backends)
        self._watched, self._states = (*_LOWERING, *of_the_backends), dict[str, str]()
        reader = Reader()
        for name, module in list(sys.modules.items()):
            if name.startswith(_AROUND_IT) and not self._is_watched(name):
                reader.state(name, module)
        self.states()

    def _is_watched(self, module: str) -> bool:
        return module.startswith(self._watched) and not module.startswith(FILLED_IN_LATE)

    def installation(self) -> str:
        """A digest of the files, the environment and the processor."""
        folders = {f for name in (*self._packages, *_OURS) for f in import_module(name).__path__}
        paths = [file for folder in sorted(folders) for file in _files_in(folder)]
        paths += sorted(map(str, torch.ops.loaded_libraries))
        files = [(p, (s := os.stat(p)).st_size, s.st_mtime, s.st_ctime) for p in paths]
        if max(max(file[2:]) for file in files) > _start_of_the_process():
            raise UnhashableError("a library has changed since this process began")
        homes = (home for home in sys.path if os.path.isdir(home))
        facts = (
            files,
            sorted({name for home in homes for name in os.listdir(home) if name.endswith("-info")}),
            sorted(item for item in os.environ.items() if not _OF_THE_SHELL.fullmatch(item[0])),
            (sys.version, sys.flags.optimize, platform.machine()),
            (torch.backends.cpu.get_cpu_capability(), torch.get_default_dtype()),
        )
        return _digest(facts)

    def states(self) -> dict[str, str]:
        """A digest of the globals and class attributes of each module that is loaded."""
        reader = Reader()
        for name, module in list(sys.modules.items()):
            if self._is_watched(name) and name not in self._states and module:
                self._states[name] = _digest(sorted(reader.state(name, module)))
        return dict(self._states)

    def before_and_after(self) -> dict[str, list[str]]:
        """For a build that was just made. It has filled some tables, as any would.

        Those of ExecuTorch are known, and left out anyway.
        """
        found = {name: [state] for name, state in self.states().items()}
        for name in (name for name in found if not name.startswith(PACKAGES)):
            found[name].append(_digest(sorted(Reader().state(name, sys.modules[name]))))
        return found

    def are_as(self, states: Mapping[str, Collection[str]]) -> bool:
        for name in states.keys() - sys.modules.keys():
            import_module(name)
        own = self.states()
        return all(own.get(name) in states[name] for name in states)


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _files_in(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_file():
            yield entry.path
        elif entry.is_dir() and entry.name not in _NOT_READ:
            yield from _files_in(entry.path)


def _start_of_the_process() -> float:
    """A fork has the modules that its parent imported."""
    process = psutil.Process()
    while (parent := process.parent()) and parent.cmdline() == process.cmdline():
        process = parent
    return float(process.create_time())
