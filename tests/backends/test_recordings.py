"""On each backend: one run of a script answers a diagnosis and a fix, and `apply` knows the fix."""

import sys
from pathlib import Path

import pytest

import ettap
from tests.backends.test_verdicts import running
from tests.support.reports import named
from tests.test_cli import command

pytestmark = pytest.mark.backends

SCRIPT = """
import torch
from benchmarks.faults import Fault, planted
from ettap.backends import backend_named
from tests.support.nets import residual

torch.manual_seed(0)
backend = backend_named({name!r})
backend.set_up()
exported = torch.export.export(*residual())
fault = Fault("second.0", size=0.3)
(planting := planted(fault, backend={name!r})).__enter__()
edge = backend.lower(dict(forward=exported), [backend.partitioner(False)], None, None)
with open("model.pte", "wb") as file:
    edge.to_executorch().write_to_file(file)
"""


@pytest.mark.parametrize("name", ["qnn", "openvino", "coreml", "vulkan", "tosa"])
def test_a_recording_is_diagnosed_and_fixed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("export.py").write_text(SCRIPT.format(name=running(name)))
    export = ("--", sys.executable, "export.py")

    recorded = command("record", "-o", "m.ettap", *export)
    assert recorded.exit_code == 0, recorded.output
    report, fix = ettap.diagnose("m.ettap"), ettap.fix("m.ettap")
    builds = [ettap.diagnose("m.ettap", taps=ettap.taps.modules("head")).builds for _ in range(2)]
    fix.save("fix.json")
    applied = command("apply", "fix.json", *export)

    assert (named(report), report.builds) == ([("second.0", "backend")], 0)
    assert fix.verified, fix
    assert builds[0] > builds[1] == 0
    assert "The program is the one that `ettap fix` verified." in applied.stderr
