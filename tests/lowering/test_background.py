"""Tapped builds that another process makes while this one makes the untapped program."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch
from executorch.backends.xnnpack.operators import node_visitor
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap._files import scratch
from ettap._processes import cores
from ettap.workers.imports import WorkerImports
from ettap.workers.pool import LOWERING, isolated
from tests.support.reports import but_for_builds, named

pytestmark = [pytest.mark.skipif(cores() == 1, reason="There is no second core."), pytest.mark.slow]


def deep(pairs=26):
    layers = (layer for _ in range(pairs) for layer in (nn.Linear(4, 4), nn.Tanh()))
    return nn.Sequential(*layers).eval(), (torch.randn(2, 4),)


@pytest.fixture
def compiled_here(monkeypatch):
    """How often this process has serialized a delegate. A worker is up, and nothing is kept."""
    from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as module

    monkeypatch.setenv("ETTAP_CACHE_MIB", "0")
    with scratch() as folder:
        imports = WorkerImports.of_this_process([XnnpackPartitioner])
        isolated(os.getpid, imports, folder, None, LOWERING)
    start = module._delegate_instance_id
    return lambda: module._delegate_instance_id - start


def test_the_workers_build_gives_the_report_that_this_process_would(compiled_here, monkeypatch):
    model, inputs = deep()

    with planted(Fault("4")):
        beside = ettap.diagnose(model, inputs)
        first = compiled_here()
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
        in_turn = ettap.diagnose(model, inputs)

    assert (first, compiled_here() - first) == (1, 2)
    assert [(named(each), each.builds) for each in (beside, in_turn)] == [
        ([("4", "backend")], 2)
    ] * 2
    assert but_for_builds(beside) == but_for_builds(in_turn)


def test_each_method_gets_its_own_graph(compiled_here):
    (first, inputs), (second, _) = deep(13), deep(14)
    programs = {"z": torch.export.export(first, inputs), "a": torch.export.export(second, inputs)}

    report = ettap.diagnose(programs)

    assert (report.verdict, report.fidelity, compiled_here()) == ("healthy", "bitwise", 2)


def test_a_worker_whose_libraries_differ_is_not_believed(compiled_here, monkeypatch):
    """Its program would be right, and no layer would be named."""
    visitors = node_visitor._node_visitor_dict
    monkeypatch.setitem(visitors, "aten.tanh.default", visitors["aten.sigmoid.default"])
    monkeypatch.setattr(visitors["aten.tanh.default"], "target", "aten.tanh.default")

    report = ettap.diagnose(*deep())

    assert (compiled_here(), report.fidelity, report.culprits[0].ops) == (2, "bitwise", ("tanh",))
