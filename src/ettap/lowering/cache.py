"""Builds that are kept in the user's cache, and all that must be the same to use one again."""

import contextlib
import functools
import os
import platform
import re
import sys
import zipfile
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import psutil
import torch

from ettap._cache import UserCache
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.pte import fingerprint
from ettap.lowering.content_hash import ContentHash, UnhashableError
from ettap.lowering.lowering import Lowering
from ettap.lowering.recorded import RecordedLowering
from ettap.workers import serializer
from ettap.workers.users_code import patches_in_place

_PACKAGES = ("torch", "torchao", "executorch", "ettap")
_LINKED = ("ettap.passes", "ettap.backends", "ettap.partitioner_wrappers")
_NOT_READ = ("__pycache__", "include")
_OF_THE_SHELL = re.compile(r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|PYTEST_.*|ETTAP_(PROCESS|CACHE)_.*")


class BuildCache:
    """The kept builds of one recorded lowering.

    A recording's file fixes all that its builds depend on, the user's code included. A lowering in
    this process is known by its graphs, its steps and the very program that it gave, so whatever
    has changed that program, in any library, gives other keys.
    """

    def __init__(self, lowering: Lowering, cache: UserCache, key: ContentHash) -> None:
        self._lowering, self._cache, self._key = lowering, cache, key

    @staticmethod
    def of(lowering: Lowering) -> "BuildCache | None":
        """None if not all that decides a build can be seen, or the user has no cache."""
        recorded = lowering.recorded
        if not recorded or recorded.obstacle or not (cache := UserCache.of_this_account()):
            return None
        modules, is_steady = lowering.modules, lowering.backend.has_steady_payload
        packages = tuple(sorted({*_PACKAGES, *(name.partition(".")[0] for name in modules or ())}))
        own = [*recorded.partitioners(lowering.method), recorded.backend_config]
        changes = lowering.partitioners, lowering.backend_config  # Before a build has used them.
        try:
            if recorded.file_digest:
                key = ContentHash(packages, own).with_(recorded.file_digest)
                key = key.with_(dict(recorded.edges)) if recorded.has_other_edges else key
            elif modules and is_steady and isinstance(recorded.outcome, LoweredProgram):
                key = _content_of(recorded, packages)
            else:
                return None
            patches = [each for each in patches_in_place() if each.module.split(".")[0] != "ettap"]
            if patches or (recorded.patches and not recorded.file_digest):
                return None
            return BuildCache(
                lowering, cache, key.with_((lowering.method, changes, _surroundings(packages)))
            )
        except UnhashableError:
            return None

    def get(self, variation: Any) -> Any:
        """`variation` tells one build from another. None if there is no whole one."""
        with contextlib.suppress(Exception):
            path = self._cache.used(self._name(variation))
            with zipfile.ZipFile(path) as archive:
                is_whole = archive.testzip() is None
            return serializer.load(path, self._weights) if is_whole else None
        return None

    def put(self, variation: Any, build: Any) -> None:
        """A build that cannot be kept is only made again."""
        write = functools.partial(serializer.dump, build, shared=self._weights, keeps_inputs=False)
        with contextlib.suppress(Exception):
            self._cache.keep(self._name(variation), write)

    @property
    def _weights(self) -> list[torch.Tensor]:
        return self._lowering.recorded.weights if self._lowering.recorded else []

    def _name(self, variation: Any) -> str:
        return f"builds/{self._key.with_(variation)}.zip"


def _content_of(recorded: RecordedLowering, packages: tuple[str, ...]) -> ContentHash:
    assert isinstance(recorded.outcome, LoweredProgram)
    steps = recorded.steps, recorded.backend_config, recorded.constant_methods
    program = fingerprint(recorded.outcome), recorded.torch_state
    return ContentHash(packages).with_((program, dict(recorded.edges), steps))


def _surroundings(packages: tuple[str, ...]) -> str:
    """The libraries' files, the environment and the processor, as text."""
    specs = filter(None, map(find_spec, (*packages, *_LINKED)))
    folders = {folder for spec in specs for folder in spec.submodule_search_locations or ()}
    paths = [file for folder in sorted(folders) for file in _files_in(folder)]
    paths += sorted(map(os.path.realpath, torch.ops.loaded_libraries))
    files = [(p, (s := os.stat(p)).st_size, s.st_mtime, s.st_ctime) for p in paths]
    if max(max(file[2:]) for file in files) > _start_of_the_process():
        raise UnhashableError("a library has changed since this process began")
    homes = (home for home in sys.path if os.path.isdir(home))
    # ettap points a variable at a temporary folder, which is another in each process.
    variables = (item for item in os.environ.items() if f"{os.sep}ettap-" not in item[1])
    facts = (
        files,
        sorted({name for home in homes for name in os.listdir(home) if name.endswith("-info")}),
        sorted(item for item in variables if not _OF_THE_SHELL.fullmatch(item[0])),
        (sys.version, sys.flags.optimize, platform.machine()),
        torch.backends.cpu.get_cpu_capability(),
    )
    return ascii(facts)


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
