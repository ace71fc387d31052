"""A verdict is not lost to a file that cannot be written, and a full disk is blamed on no model."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

import ettap
from ettap.cli import app
from tests.support.nets import mlp
from tests.support.processes import ETTAP, started

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="These use Linux's own files."),
    pytest.mark.slow,
]

STORED = Path(__file__).parents[1] / "data" / "v1" / "report.json"
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
# Past this size a write fails, in the workers too, as it does on a full disk.
LIMITED = """
import resource, torch, ettap
from torch import nn

resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, 2**22))
small = nn.Sequential(nn.Conv2d(1, 32, 1), nn.Tanh(), nn.Conv2d(32, 1, 1)).eval()
for function, model, x in (
    (ettap.diagnose, small, torch.randn(1, 1, 256, 256)),
    (ettap.ablate, small[:2], torch.randn(1, 1, 256, 256)),
    (ettap.diagnose, nn.Linear(2048, 2048).eval(), torch.randn(1, 2048)),
    (ettap.diagnose, nn.Tanh().eval(), torch.randn(2048, 2048)),
):
    try:
        print(function(model, (x,)).verdict)
    except ettap.EttapError as error:
        print(error)
"""


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    "words",
    [
        ["diagnose", "--json", "/proc/r.json"],
        ["fix", "--out", "/proc/m.pte"],
        ["repro", "--out", "/proc/repro"],
        ["lower", "--pte", "/proc/m.pte", "--etrecord", "m.etrecord"],
    ],
)
def test_a_folder_that_takes_no_file_is_found_before_the_model_is_read(words):
    result = command(*words, "missing.pt2")

    assert (result.exit_code, result.stderr[:26]) == (2, "Error: Cannot write '/proc")


def test_so_is_a_full_one(tmp_path):
    with mock.patch.object(Path, "write_bytes", side_effect=FULL):
        result = command("diagnose", "missing.pt2", "--json", tmp_path / "r.json")

    assert (result.exit_code, "No space left" in result.stderr) == (2, True)


def test_the_verdict_and_the_other_files_outlast_a_failed_write(tmp_path):
    result = command("show", STORED, "--csv", "/dev/full", "--markdown", tmp_path / "r.md")

    assert (result.exit_code, result.stdout[:7]) == (2, "FAULTY:")
    assert "No space left" in result.stderr
    assert "FAULTY" in (tmp_path / "r.md").read_text()


def test_a_link_stays_and_its_target_keeps_its_mode(tmp_path):
    (tmp_path / "target").touch(0o640)
    (tmp_path / "link").symlink_to("target")

    ettap.Report.load(STORED).to_json(tmp_path / "link")

    assert (tmp_path / "link").is_symlink()
    assert ettap.Report.load(tmp_path / "target").verdict == "faulty"
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o640


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    got = []
    reader = threading.Thread(target=lambda: got.append(pipe.read_text()), daemon=True)
    reader.start()

    result = command("show", STORED, "--csv", pipe)
    reader.join(30)

    assert (result.exit_code, pipe.is_fifo(), got[0][:6]) == (1, True, '"name"')


def test_standard_output_as_a_file_name(tmp_path):
    with (tmp_path / "out").open("w") as file:
        started([*ETTAP, "show", STORED, "--csv", "/dev/stdout"], tmp_path, stdout=file).wait()

    text = (tmp_path / "out").read_text()
    assert (text[:7], '"name","module"' in text) == ("FAULTY:", True)


@pytest.mark.parametrize("sink", ["full", "closed", "both closed"])
def test_a_failed_print_does_not_mean_faulty(sink, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        errors = closed if sink == "both closed" else subprocess.PIPE
        words = [*ETTAP, "diff", STORED, STORED, "--markdown", "d.md"]
        process = started(words, tmp_path, stdout=full if sink == "full" else closed, stderr=errors)
        said = process.communicate()[1]

    assert (process.returncode, (tmp_path / "d.md").exists()) == (2, True)
    assert said is None or said.startswith("Error: cannot write to standard output")


def test_temporary_files_that_do_not_fit(tmp_path):
    said, errors = started([sys.executable, "-c", LIMITED], tmp_path).communicate()

    start = f"There is no space left for temporary files in {str(tmp_path / 'tmp')!r}"
    assert [line[: len(start)] for line in said.splitlines()] == [start] * 4, errors


def test_any_failure_on_a_full_disk_names_the_disk():
    usage = shutil.disk_usage(tempfile.gettempdir())._replace(free=0)

    with (
        mock.patch.object(shutil, "disk_usage", return_value=usage),
        pytest.raises(ettap.EttapError, match="no space left for temporary files"),
    ):
        ettap.diagnose(*mlp(), transform_passes=[lambda graph: 1 / 0])
