"""Arm cores under QEMU's user mode, from the folder that `ettap setup arm` has made."""

import functools
import hashlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy

from ettap._cache import private_folder
from ettap._files import scratch
from ettap._processes import status_of
from ettap.errors import EttapError
from ettap.targets.build_runner import SOURCES

CORES = ("cortex-a53", "cortex-a76", "cortex-a710")
"""Armv8.0; with fp16 arithmetic and dot products; with i8mm, bf16 and SVE2 too."""
COMMONEST, EVERY_CORE = CORES[1], "arm"
QEMU, LOADER, RUNNER = "qemu-aarch64", "lib/ld-linux-aarch64.so.1", "ettap_runner"
KNOWN_ANSWERS = "known-answers"
"""A folder for each family of kernels: a runner's files, and `answers.json` for its outputs."""

_TIMEOUT = 120.0
_NOT_LINUX = (
    "Arm cores are emulated by QEMU's user mode, which only Linux has. On Windows, use WSL. A Mac "
    "with Apple silicon runs Arm's kernels itself, with no --device. A phone works from any "
    "system, with --device adb."
)


def emulator_folder() -> Path:
    """For the installed executorch and this ettap's runner. It exists only once it is whole."""
    if sys.platform != "linux":
        raise EttapError(_NOT_LINUX)
    if (home := private_folder("XDG_DATA_HOME", ".local/share")) is None:
        raise EttapError(
            "ettap keeps its emulator in ~/.local/share/ettap, which cannot be written, or which "
            "other accounts can write to. Set XDG_DATA_HOME to a folder of your own."
        )
    digest = hashlib.sha256(SOURCES[0].read_bytes()).hexdigest()[:8]
    return home / f"arm-{version('executorch')}-{digest}"


@dataclass(frozen=True)
class EmulatedCore:
    """One of `CORES`, on the QEMU of a folder."""

    name: str
    folder: Path

    @staticmethod
    def trusted(name: str) -> "EmulatedCore":
        """Raises unless it is set up, and gives the known answers."""
        if not ((folder := emulator_folder()) / QEMU).exists():
            raise EttapError(
                "The emulator of Arm's cores is not set up for executorch "
                f"{version('executorch')}. Run `ettap setup arm` once."
            )
        if refusal := (core := EmulatedCore(name, folder)).refusal():
            raise EttapError(refusal)
        return core

    @property
    def prefix(self) -> list[str]:
        """The words that go before a program for Arm Linux."""
        qemu, loader = str(self.folder / QEMU), self.folder / LOADER
        return [qemu, "-cpu", self.name, str(loader), "--library-path", str(loader.parent)]

    def refusal(self) -> str:
        """Why it cannot be believed, or "". The system's QEMU may be replaced at any time."""
        qemu = (self.folder / QEMU).resolve()
        wrong = _wrong_answers(self, qemu.stat().st_mtime_ns)
        return wrong and (
            f"The emulated {self.name} is refused: {qemu} gets known answers wrong ({wrong}), so "
            "it would make a right model look faulty. Take that QEMU off the PATH, and run "
            "`ettap setup arm --force` to get conda-forge's."
        )


@functools.cache
def _wrong_answers(core: EmulatedCore, qemu_changed_at: int) -> str:
    families = sorted((core.folder / KNOWN_ANSWERS).iterdir())
    return ", ".join(wrong for family in families for wrong in _wrong_kernels(core, family))


def _wrong_kernels(core: EmulatedCore, family: Path) -> Iterator[str]:
    with scratch() as out:
        words = [*core.prefix, str(core.folder / RUNNER), "--model_path", "model.pte"]
        words += ["--method_name", "forward", "--calls", "calls", "--output_folder", str(out)]
        if status_of(words, out / "log", _TIMEOUT, cwd=family) != 0:
            yield f"{family.name} does not run"
            return
        for index, answer in enumerate(json.loads((family / "answers.json").read_bytes())):
            expected = numpy.array(answer["values"])
            error = numpy.fromfile(out / f"0-{index}.bin", answer["dtype"]) - expected
            if not numpy.linalg.norm(error) <= answer["most_error"] * numpy.linalg.norm(expected):
                yield f"{family.name} {answer['kernel']}"
