"""What another process has to load before it can lower as this one does."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from executorch.exir import to_edge
from torch.export import ExportedProgram

from ettap._upstream import pickling
from ettap.backends import backend_named, known_backends
from ettap.passes.graph.nodes import all_operators
from ettap.workers.users_code import LIBRARIES, are_users

# Importing one of these may start threads, or reach the network.
_ONLY_IF_USED = ("executorch.backends.", "executorch.examples.", "coremltools")


@dataclass(frozen=True)
class WorkerImports:
    """The modules and native libraries that a worker loads first. Call it there."""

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

    def with_the_operators_of(self, programs: Iterable[ExportedProgram]) -> "WorkerImports":
        """Any installed package may define some. Those of the user's own code are pickled."""
        nodes = (node for each in programs for node in all_operators(each.graph_module))
        homes = pickling.modules_that_define(node.target for node in nodes)
        names = (module.__name__ for module in homes if not are_users(vars(module)))
        return replace(self, modules=list(dict.fromkeys((*self.modules, *names))))

    def load(self) -> None:
        """What is missing here shows when a value that needs it is read."""
        for name in self.modules:
            if name not in sys.modules and not name.startswith(_ONLY_IF_USED):
                _tried(importlib.import_module, name)
        for library in sorted({*self.libraries} - set(map(str, torch.ops.loaded_libraries))):
            _tried(torch.ops.load_library, library)
        for name in self.modules:
            _tried(importlib.import_module, name)

    def __call__(self) -> None:
        for name in self.blocked:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        self.load()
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
