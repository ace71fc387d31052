"""`ettap build-runner`: compile ettap's runner against a wheel of executorch."""

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ettap._files import replacing, scratch
from ettap._processes import status_of, words_of
from ettap.errors import EttapError

SOURCES = tuple(
    Path(__file__).with_name("runner") / n for n in ("ettap_runner.cpp", "CMakeLists.txt")
)
_TIMEOUT = 600.0


def compile_runner(path: Path, source: Path = SOURCES[0]) -> None:
    """For this machine, against the installed executorch."""
    spec = find_spec("executorch")
    folders = map(Path, (spec and spec.submodule_search_locations) or ())
    root = next((folder for folder in folders if any(folder.glob("lib/libexecutorch.*"))), None)
    if root is None:
        raise EttapError(
            "The installed executorch has no C++ libraries. Build the runner with CMake, from what "
            "`ettap build-runner --sources FOLDER` writes."
        )
    compiler = words_of(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise EttapError(f"There is no C++ compiler {compiler[0]!r}. Install one, or set CXX.")
    compile_against(root, compiler, path, source)


def libraries_in(package: Path) -> list[Path]:
    """Every kernel and backend that the wheel has as a library, except CUDA."""
    return [file for file in sorted(package.glob("lib/libexecutorch*")) if "cuda" not in file.name]


def compile_against(
    package: Path, compiler: Sequence[str], path: Path, source: Path = SOURCES[0]
) -> None:
    includes = package / "include", package / "include/executorch/runtime/core/portable_type/c10"
    words = [*compiler, "-std=c++17", str(source), *(f"-I{folder}" for folder in includes)]
    words += ["-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
    # Kernels and backends register themselves, so no symbol of theirs is needed.
    words += ["-Wl,--no-as-needed"] * (sys.platform == "linux")
    words += [*map(str, libraries_in(package)), "-ldl"]
    words += ["-Xlinker", "-rpath", "-Xlinker", str(package / "lib")]
    with scratch() as folder, replacing(path) as new:
        if status_of([*words, "-o", str(folder / "runner")], folder / "log", _TIMEOUT) != 0:
            said = (folder / "log").read_text("utf-8", "replace")[-2000:]
            raise EttapError(f"{compiler[0]} could not build the runner. It needs C++17.\n{said}")
        shutil.copyfile(folder / "runner", new)
    path.chmod(0o755)
