"""Where the parts of the emulator come from: the system, the package index, or conda-forge."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from ettap._files import scratch
from ettap._processes import status_of
from ettap.errors import EttapError
from ettap.targets.emulator import CORES

_TIMEOUT = 1800.0
_PLATFORM = "manylinux_2_28"


@dataclass(frozen=True)
class Tool:
    """A program that is the system's, or else comes from a package of conda-forge's."""

    title: str
    found: str | None
    package: str
    name_in_the_package: str

    @property
    def source(self) -> str:
        return self.found or f"{self.package} from conda-forge, with micromamba"

    def installed(self, prefix: Path, downloads: Path) -> Path:
        if self.found:
            return Path(self.found)
        words = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix), self.package]
        words += ["--root-prefix", str(downloads), "--override-channels", "-c", "conda-forge"]
        problem = f"micromamba could not install {self.package}."
        output_of(words, problem, CONDA_PKGS_DIRS=str(downloads))  # Not the user's own cache.
        return prefix / "bin" / self.name_in_the_package


def qemu() -> Tool:
    """The system's only if it has every core. Debian 12's lacks one, and gets int8 wrong."""
    found = (shutil.which(name) for name in ("qemu-aarch64", "qemu-aarch64-static"))
    recent = (path for path in filter(None, found) if {*CORES} <= {*_cores_of(path)})
    return Tool("QEMU", next(recent, None), "qemu-execve-aarch64>=10", "qemu-execve-aarch64")


def _cores_of(qemu: str) -> list[str]:
    with scratch() as folder:  # Its exit status is 1.
        status_of([qemu, "-cpu", "help"], folder / "log", _TIMEOUT)
        return (folder / "log").read_text("utf-8", "replace").split()


def compiler() -> Tool:
    found = shutil.which("aarch64-linux-gnu-g++")
    return Tool("a cross compiler", found, "gxx_impl_linux-aarch64", "aarch64-conda-linux-gnu-g++")


def require_micromamba(tools: Sequence[Tool]) -> None:
    lacking = " and ".join(tool.title for tool in tools if not tool.found)
    if lacking and not shutil.which("micromamba"):
        raise EttapError(
            f"This system lacks {lacking} for aarch64, and micromamba to get that with. Install "
            "micromamba, which needs no root; or QEMU 8.2 or later and the compiler, as with "
            "`apt-get install qemu-user g++-aarch64-linux-gnu`."
        )


def wheel() -> str:
    """A local version, such as +cpu, names a build for this machine."""
    return f"executorch=={version('executorch').partition('+')[0]}"


def unpack_wheel(folder: Path) -> Path:
    """The package's folder. An environment that uv has made has no pip."""
    if find_spec("pip") or not shutil.which("uv"):
        words = [sys.executable, "-m", "pip", "install", "--no-compile", "--no-user"]
        words += ["--platform", f"{_PLATFORM}_aarch64"]
    else:
        words = ["uv", "pip", "install", "--python", sys.executable]
        words += ["--python-platform", f"aarch64-{_PLATFORM}"]
    words += ["--no-deps", "--only-binary", ":all:", "--target", str(folder), wheel()]
    lacks = (
        f"The aarch64 wheel of {wheel()} could not be installed. For a nightly or your own build, "
        "say where its wheel is, with PIP_INDEX_URL or PIP_FIND_LINKS."
    )
    output_of(words, lacks)
    if not (folder / "executorch/lib/libexecutorch.so").exists():
        raise EttapError(
            f"The wheel of {wheel()} has no C++ libraries to build a runner with. Upgrade to "
            "executorch 1.6, or use a phone, with --device adb."
        )
    return folder / "executorch"


def output_of(words: Sequence[str], problem: str, **variables: str) -> str:
    with scratch() as folder:
        status = status_of(words, folder / "log", _TIMEOUT, variables=variables)
        said = (folder / "log").read_text("utf-8", "replace").strip()
    if status != 0:
        raise EttapError(f"{problem}\n{said[-1500:]}")
    return said
