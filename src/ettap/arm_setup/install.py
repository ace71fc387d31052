"""The emulator's folder. It is made under another name, and gets its own only once it is whole."""

import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ettap._files import writing
from ettap._processes import removed_at_the_end
from ettap.arm_setup import sources
from ettap.arm_setup.known_answers import write_known_answers
from ettap.targets.build_runner import compile_against, libraries_in
from ettap.targets.emulator import KNOWN_ANSWERS, LOADER, QEMU, RUNNER, emulator_folder

# What the runner and the wheel need of Arm Linux. With them, the compiler need not be kept.
_SYSTEM_LIBRARIES = (
    *(Path(LOADER).name, "libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"),
    *("libstdc++.so.6", "libgcc_s.so.1"),
)


@dataclass(frozen=True)
class Installation:
    """What would be installed, and where. Nothing is downloaded before `make`."""

    folder: Path
    qemu: sources.Tool
    compiler: sources.Tool

    @staticmethod
    def planned() -> "Installation":
        plan = Installation(emulator_folder(), sources.qemu(), sources.compiler())
        sources.require_micromamba([plan.qemu, plan.compiler])
        return plan

    def __str__(self) -> str:
        return (
            f"Installing into {self.folder}:\n"
            f"  ExecuTorch's libraries: the aarch64 wheel of {sources.wheel()}\n"
            f"  QEMU: {self.qemu.source}\n"
            f"  ettap's runner, built by a compiler that is not kept: {self.compiler.source}"
        )

    def make(self, progress: Callable[[str], None]) -> None:
        work = self.folder.with_name(f".arm-{secrets.token_hex(6)}.part")
        with removed_at_the_end(work), writing(self.folder):
            (new := work / "new").mkdir(parents=True)
            progress("Getting the wheel")
            package = sources.unpack_wheel(work / "wheel")
            progress("Getting QEMU")
            qemu = self.qemu.installed(new / "qemu", work / "downloads")
            (new / QEMU).symlink_to(
                os.path.abspath(qemu) if self.qemu.found else qemu.relative_to(new)
            )
            # Its package brings a whole system for Arm along, of half a gigabyte.
            shutil.rmtree(new / "qemu/aarch64-conda-linux-gnu", ignore_errors=True)
            progress("Getting the compiler")
            compiler = str(self.compiler.installed(work / "compiler", work / "downloads"))
            progress("Building the runner")
            compile_against(package, [compiler], new / RUNNER)
            (new / "lib").mkdir()
            for library in libraries_in(package):
                shutil.copy(library, new / "lib")
            for name in _SYSTEM_LIBRARIES:
                asked = [compiler, f"-print-file-name={name}"]
                shutil.copy(sources.output_of(asked, f"{compiler} fails."), new / "lib")
            progress("Lowering the programs that test each core")
            write_known_answers(new / KNOWN_ANSWERS)
            if self.folder.exists():
                self.folder.rename(work / "old")
            new.rename(self.folder)
