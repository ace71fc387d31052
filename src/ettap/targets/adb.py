"""An Android phone, through adb. Its own failures are never taken for the model's."""

import contextlib
import hashlib
import math
import os
import secrets
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ettap._files import scratch
from ettap._processes import status_of
from ettap.errors import EttapError
from ettap.targets.runner_protocols import DATA, INPUTS, OUTPUTS, PROGRAM

TMP = "/data/local/tmp"
"""The one place where adb's shell may both write and execute."""
_HOME = f"{TMP}/ettap"
_QUICK, _TRANSFER = 60.0, 3600.0
_PROPERTIES = (
    "ro.product.manufacturer",
    "ro.product.model",
    "ro.soc.model",
    "ro.build.version.release",
)
# The DSP looks in the vendor's folders for what QNN's own libraries need.
_DSP_FOLDERS = ";/vendor/lib/rfsa/adsp;/vendor/dsp;/dsp"

Start = Callable[[Callable[[str], str], float], int | None]
"""Given the shell line for a prefix to the runner's words, and a timeout: the exit status."""


class Phone:
    """An Android phone that adb reaches.

    Attributes:
        chip: Its system on a chip, such as "SM8650"; empty before Android 12.
        description: Its model, chip, system and graphics driver.
    """

    def __init__(self, device: str) -> None:
        serial = device.partition(":")[2]
        sdk = Path(os.environ.get("ANDROID_HOME", os.devnull), "platform-tools")
        if not (adb := shutil.which("adb") or shutil.which("adb", path=sdk)):
            raise EttapError("adb is not found. Install Android's platform tools, on the PATH.")
        self._adb = [os.path.abspath(adb), *["-s", serial] * bool(serial)]
        # Before it, adb says so if it had to start its server.
        self.serial = self._call("get-serialno").split()[-1]
        self._adb[1:] = ["-s", self.serial]
        asked = "".join(f"getprop {name}; " for name in _PROPERTIES)
        said = self._shell(f"{asked}dumpsys SurfaceFlinger 2>&1 | grep GLES: || true")
        maker, model, self.chip, release, driver, *_ = map(str.strip, [*said.splitlines(), ""])
        facts = self.chip, f"Android {release}", driver.replace("GLES:", "driver", 1)
        self.description = f"{maker} {model} ({'; '.join(filter(None, facts))})"

    def first_of(self, paths: Sequence[str]) -> str | None:
        """The first of these files that the phone has."""
        tests = (f"[ -f {path} ] && echo {path}; " for path in map(shlex.quote, paths))
        return next(iter(self._shell("".join(tests) + "true").splitlines()), None)

    def installed(self, files: Sequence[Path]) -> str:
        """The phone's folder for these. It is named by their contents, and kept for later runs."""
        digest = hashlib.sha256()
        for file in files:
            with file.open("rb") as content:
                digest.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
        folder = f"{_HOME}/tools-{digest.hexdigest()[:16]}"
        if not self.first_of([f"{folder}/.whole"]):
            with self._folder() as new:
                self._call("push", *map(str, files), new, timeout=_TRANSFER)
                ready = f"chmod 755 {new}/* && : > {new}/.whole"
                self._shell(f"{ready} && {{ [ -d {folder} ] || mv {new} {folder}; }}")
        return folder

    @contextlib.contextmanager
    def working_on(self, folder: Path, libraries: Sequence[str]) -> Iterator[Start]:
        """The program in `folder` is pushed once. `libraries` are folders on the phone."""
        with self._folder() as there:
            files = (folder / name for name in (PROGRAM, DATA) if (folder / name).exists())
            self._call("push", *map(str, files), there, timeout=_TRANSFER)
            paths = {
                "LD_LIBRARY_PATH": ":".join(libraries),
                "ADSP_LIBRARY_PATH": ";".join(libraries) + _DSP_FOLDERS,
            }
            set_up = " ".join(f"{name}={shlex.quote(value)}" for name, value in paths.items())
            yield lambda line, timeout: self._run(folder, there, f"export {set_up}", line, timeout)

    @contextlib.contextmanager
    def _folder(self) -> Iterator[str]:
        there = f"{_HOME}/run-{secrets.token_hex(6)}"
        # A cable that was pulled leaves one behind.
        sweep = f"find {_HOME} -maxdepth 1 -name 'run-*' -mtime +0 -exec rm -rf {{}} ';'"
        self._shell(f"mkdir -p {there} && {{ {sweep} || true; }}")
        try:
            yield there
        finally:
            with contextlib.suppress(EttapError):
                self._shell(f"rm -rf {there}")

    def _run(
        self, folder: Path, there: str, set_up: str, line: Callable[[str], str], timeout: float
    ) -> int | None:
        self._shell(f"cd {there} && rm -rf {INPUTS} {OUTPUTS} ended && mkdir {INPUTS} {OUTPUTS}")
        self._call("push", str(folder / INPUTS), there, timeout=_TRANSFER)
        seconds, out = math.ceil(timeout), f"{there}/{OUTPUTS}"
        prefix = f"""timeout -s KILL {seconds} sh -c 'echo $$ > pid; exec "$@"' sh"""
        # Android's builds of ExecuTorch log only to logcat.
        logcat = f'logcat -d -v raw --pid="$(cat pid)" "*:W" | grep -v "^-----" >> {out}/log'
        steps = (
            f"cd {there} || exit; {set_up}; began=$(date +%s)",
            f"( {line(prefix)} ) > {out}/log 2>&1; s=$?",
            f"echo $s $(($(date +%s) - began)) > {out}/status",
            f"[ $s = 0 ] || {logcat}; true",  # So the status of adb is its own.
        )
        self._shell("; ".join(steps), timeout + _QUICK)
        self._call("pull", out, str(folder), timeout=_TRANSFER)
        (folder / OUTPUTS / "log").replace(folder / "log")
        status, took = map(int, (folder / OUTPUTS / "status").read_text().split())
        return None if status and took >= seconds else status

    def _shell(self, line: str, timeout: float = _QUICK) -> str:
        return self._call("shell", line, timeout=timeout)

    def _call(self, *words: str, timeout: float = _QUICK) -> str:
        with scratch() as folder:
            status = status_of([*self._adb, *words], folder / "log", timeout)
            said = (folder / "log").read_text("utf-8", "replace")
        if status != 0:
            what = f"did not finish within {timeout:g} s" if status is None else "failed"
            last = "".join(f"\n  {line}" for line in said.splitlines()[-4:])
            raise EttapError(
                f"`adb {words[0]}` {what}.{last}\nCheck `adb devices`: the phone must be connected "
                "and allow USB debugging. Choose one of several with --device adb:SERIAL."
            )
        return said
