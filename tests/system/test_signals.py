"""However ettap ends, it leaves no process, no temporary file and no half-written one."""

import random
import signal
import subprocess
import sys
import time

import pytest
import torch

import ettap
from ettap._processes import line_of
from tests.support.nets import mlp
from tests.support.processes import ETTAP, hanging_runner, left_behind, started, wait_until

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals."),
    pytest.mark.slow,
]

EXPORT = """
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

model = torch.export.load("m.pt2")
to_edge_transform_and_lower(model, partitioner=[XnnpackPartitioner()]).to_executorch()
"""


@pytest.fixture
def folder(tmp_path):
    torch.export.save(torch.export.export(*mlp()), tmp_path / "m.pt2")
    (tmp_path / "export.py").write_text(EXPORT)
    return tmp_path


@pytest.mark.parametrize("seed", range(10))
def test_a_signal_at_a_random_moment(seed, folder):
    chance = random.Random(seed)
    number = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP][seed % 3]
    words = [
        ["diagnose", "m.pt2", "--json", "r.json", "--html", "r.html"],
        ["ablate", "m.pt2", "--journal", "j"],
        ["diagnose", "--json", "r.json", "--", "python", "export.py"],
        ["lower", "m.pt2", "--pte", "m.pte", "--etrecord", "m.etrecord"],
    ][seed % 4]
    process = started([*ETTAP, *words], folder)
    wait_until(lambda: any((folder / "tmp").iterdir()) or process.poll() is not None)
    time.sleep(chance.uniform(0, 8 if "--" in words or "ablate" in words else 2))

    process.send_signal(number)
    _, errors = process.communicate(timeout=60)

    assert process.returncode in (0, 128 + number), errors
    assert (left_behind(folder), "Traceback" in errors) == ([], False)
    if (folder / "r.json").exists():
        assert ettap.Report.load(folder / "r.json").verdict == "healthy"
    if (folder / "r.html").exists():
        assert (folder / "r.html").read_text().rstrip().endswith("</html>")


SIGNAL_IN_TORCHS_START = """
import signal, sys
from ettap.cli import main

def inside_the_call(frame, event, function, entered=[]):
    if event == "c_call" and function.__name__ == "_c10d_init":
        entered.append(True)
    elif event == "call" and entered:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGTERM)

sys.setprofile(inside_the_call)
main()
"""


def test_a_signal_while_torchs_native_code_starts_does_not_abort(folder):
    process = started([sys.executable, "-c", SIGNAL_IN_TORCHS_START, "ablate", "m.pt2"], folder)
    _, errors = process.communicate(timeout=60)

    assert (process.returncode, left_behind(folder)) == (128 + signal.SIGTERM, []), errors


LATE_SIGNAL = """
import os, signal
from ettap.cli import main

class Late:
    def __del__(self, kill=os.kill, process=os.getpid(), number=int(signal.SIGTERM)):
        kill(process, number)

late = Late()
main()
"""


@pytest.mark.parametrize(
    "words, code", [(["--version"], 0), (["diagnose", "--no-such-flag", "--", "python"], 2)]
)
def test_a_signal_while_python_shuts_down_leaves_the_exit_code(words, code, tmp_path):
    process = started([sys.executable, "-c", LATE_SIGNAL, *words], tmp_path)
    _, errors = process.communicate(timeout=60)

    assert process.returncode == code, errors


def test_ctrl_c_ends_the_runner_and_starts_no_other(folder):
    runner = line_of(hanging_runner(folder))
    process = started([*ETTAP, "ablate", "m.pt2", "--workers", "1", "--runner", runner], folder)
    assert wait_until((folder / "starts").exists)

    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)

    assert (process.returncode, left_behind(folder)) == (130, [])
    assert (folder / "starts").read_text() in ("", "x")


def test_a_script_that_is_killed_leaves_nothing(folder):
    script = f"import ettap; ettap.diagnose('m.pt2', runner={hanging_runner(folder)})"
    process = started([sys.executable, "-c", script], folder)
    assert wait_until((folder / "starts").exists)
    assert left_behind(folder)

    process.kill()
    process.communicate()

    assert wait_until(lambda: not left_behind(folder), 30), left_behind(folder)


INSIDE_EXEC = """
import sys
from ettap.cli.ending import exit_code_of

sys.exit(exit_code_of(lambda: exec("import signal; signal.raise_signal(signal.SIGINT)")))
"""


def test_ctrl_c_inside_generated_code_keeps_the_exit_code(tmp_path):
    (tmp_path / "generated.py").write_text(INSIDE_EXEC)
    process = started([sys.executable, "-m", "generated"], tmp_path)

    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 130)


# As macOS does for sh, this hides the mark in the environment.
WITHOUT_ITS_MARK = """
import os, sys
from ettap._processes import Process

words = ["env", "-i", "TEST_FOLDER=" + os.getcwd(), "/bin/sh", "-c", "/bin/sleep 99 & : > up; wait"]
with Process(words):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_script_whose_environment_is_hidden_is_ended_with_its_children(is_killed, tmp_path):
    process = started([sys.executable, "-c", WITHOUT_ITS_MARK], tmp_path, stdin=subprocess.PIPE)
    assert process.stdout.readline() and wait_until((tmp_path / "up").exists)

    if is_killed:
        process.kill()
    else:
        process.stdin.close()

    assert wait_until(lambda: not left_behind(tmp_path), 30), left_behind(tmp_path)
