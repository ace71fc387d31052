"""Running ettap as a user does, and finding what it has left behind."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ETTAP = [sys.executable, "-m", "ettap"]
# Its child outlives its parent, as a script's background command does.
HANGING = """
import subprocess, sys, time
from pathlib import Path

sleeper = [sys.executable, "-c", "import time; time.sleep(99)"]
subprocess.run([sys.executable, "-c", f"import subprocess; subprocess.Popen({sleeper})"])
with Path(__file__).with_name("starts").open("a") as file:
    file.write("x")
time.sleep(99)
"""


def hanging_runner(folder):
    (folder / "hang.py").write_text(HANGING)
    return [sys.executable, str(folder / "hang.py"), "{pte}", "{output}"]


def environment(folder, *paths):
    """With a temporary folder of its own, by which its processes are known too."""
    (folder / "tmp").mkdir(exist_ok=True)
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        "TMPDIR": str(folder / "tmp"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "TEST_FOLDER": str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, *inherited, ROOT])),
    }


def started(words, folder, *paths, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen(words, cwd=folder, env=environment(folder, *paths), **streams)


def processes_of(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            found += [process.cmdline()] * (process.environ().get("TEST_FOLDER") == str(folder))
    return found


def left_behind(folder):
    # Unlike rglob, os.walk bears a folder that the janitor removes meanwhile.
    parts = [name for _, _, names in os.walk(folder) for name in names if name.endswith(".part")]
    return [*processes_of(folder), *(folder / "tmp").iterdir(), *parts]


def wait_until(is_so, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_so() and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_so()
