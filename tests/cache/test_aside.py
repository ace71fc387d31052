"""Builds that a worker makes while this process makes another."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from executorch.backends.xnnpack.operators import node_visitor
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import ettap
from ettap._files import scratch
from ettap._processes import cores
from ettap.workers.pool import LOWERING, isolated
from ettap.workers.shared_value import WorkerImports

pytestmark = [pytest.mark.skipif(cores() == 1, reason="There is no second core."), pytest.mark.slow]

SCRIPT = """
import os, sys, torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from tests.cache.test_aside import deep

def note(event, arguments):
    if event == "subprocess.Popen" and "flatc" in str(arguments[1]):
        print("compiled", file=log, flush=True)

log = open("log", "w")
sys.addaudithook(note)
edge = to_edge_transform_and_lower(torch.export.export(*deep()), partitioner=[XnnpackPartitioner()])
planner = MemoryPlanningPass(alloc_graph_input=False)
edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planner))
print("ended", file=log, flush=True)
"""


def deep(pairs=26):
    layers = (layer for _ in range(pairs) for layer in (nn.Linear(4, 4), nn.Tanh()))
    return nn.Sequential(*layers).eval(), (torch.randn(2, 4),)


@pytest.fixture
def compiled_here(monkeypatch):
    """How often this process has serialized a delegate. A worker is up, and nothing is kept."""
    from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as module

    monkeypatch.setenv("ETTAP_CACHE_MIB", "0")
    with scratch() as folder:
        isolated(
            os.getpid, WorkerImports.of_this_process([XnnpackPartitioner]), folder, None, LOWERING
        )
    start = module._delegate_instance_id
    return lambda: module._delegate_instance_id - start


def test_the_worker_makes_the_program_that_this_process_would(compiled_here, monkeypatch):
    model, inputs = deep()

    beside = ettap.fix(model, inputs)
    first = compiled_here()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
    in_turn = ettap.fix(model, inputs)

    assert (first, compiled_here() - first) == (1, 2)
    assert [(f.after.verdict, f.after.builds) for f in (beside, in_turn)] == [("healthy", 2)] * 2
    assert beside.program.buffer == in_turn.program.buffer


def test_each_method_gets_its_own_graph(compiled_here):
    (first, inputs), (second, _) = deep(13), deep(14)
    programs = {"z": torch.export.export(first, inputs), "a": torch.export.export(second, inputs)}

    report = ettap.diagnose(programs)

    assert (report.verdict, report.fidelity, compiled_here()) == ("healthy", "bitwise", 2)


def test_a_worker_whose_libraries_differ_is_not_believed(compiled_here, monkeypatch):
    """Its program would be right, and the taps would seem to be at fault."""
    visitors = node_visitor._node_visitor_dict
    monkeypatch.setitem(visitors, "aten.tanh.default", visitors["aten.sigmoid.default"])
    monkeypatch.setattr(visitors["aten.tanh.default"], "target", "aten.tanh.default")

    report = ettap.diagnose(*deep())

    assert (compiled_here(), report.fidelity, report.culprits[0].ops) == (2, "bitwise", ("tanh",))


def test_a_command_is_not_lowered_again_in_its_own_process(tmp_path):
    (tmp_path / "export.py").write_text(SCRIPT)
    words = [sys.executable, "-m", "ettap", "diagnose", "--", "python", "export.py"]
    paths = os.pathsep.join([os.getcwd(), *filter(None, [os.environ.get("PYTHONPATH")])])

    done = subprocess.run(
        words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "bitwise equal to the untapped program's. Builds: 1." in done.stdout
    assert (tmp_path / "log").read_text().split()[0] == "compiled"
    assert (tmp_path / "log").read_text().split()[-1] == "ended"
