"""Methods that share a buffer in PyTorch."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from torch import nn

import ettap
from tests.support.reports import assert_healthy

pytestmark = pytest.mark.slow


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("context", torch.zeros(1, 4))

    def forward(self, x, writes):
        if writes:
            self.context.add_(x)
        return x * self.context


class Step(nn.Module):
    def __init__(self, memory, writes):
        super().__init__()
        self.memory, self.head, self.writes = memory, nn.Linear(4, 4), writes
        self.eval()

    def forward(self, x):
        return self.head(self.memory(x, self.writes))


def methods(*, is_shared=True, both_write=False):
    memory = Memory()
    reader = Step(memory if is_shared else Memory(), both_write)
    modules = {"decode": reader, "encode": Step(memory, True)}
    return modules, {name: (torch.randn(1, 4),) for name in modules}


def sharing(is_asked=True):
    planner = MemoryPlanningPass(share_mutable_buffers=is_asked)
    return ExecutorchBackendConfig(memory_planning_pass=planner)


def captured(modules, inputs, config):
    with ettap.capture() as seen:
        programs = {name: torch.export.export(modules[name], inputs[name]) for name in modules}
        edge = to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()])
        edge.to_executorch(config)
    return seen


def test_a_reader_with_its_own_copy_is_named():
    report = ettap.diagnose(*methods())

    (culprit,) = report.culprits
    assert (report.verdict, culprit.method, culprit.module) == ("faulty", "decode", "memory")
    assert "share_mutable_buffers" in culprit.advice
    assert "same bits" in culprit.witness and "dB" in culprit.effect


def test_the_cure_is_healthy():
    report = ettap.diagnose(*methods(), backend_config=sharing())

    assert_healthy(report)
    assert any("encode, decode, encode, decode" in note for note in report.notes)


def test_buffers_that_only_have_the_same_name_are_not_shared():
    assert_healthy(ettap.diagnose(*methods(is_shared=False)))


def test_two_writers_need_the_lowering_to_share():
    report = ettap.diagnose(*methods(both_write=True))

    assert report.verdict != "healthy"
    assert "share_mutable_buffers" in str(report)
    assert_healthy(ettap.diagnose(*methods(both_write=True), backend_config=sharing()))


@pytest.mark.parametrize(
    "is_shared, is_asked, verdict",
    [(True, False, "faulty"), (True, True, "healthy"), (False, False, "healthy")],
)
def test_a_captured_export_is_called_in_turn_too(is_shared, is_asked, verdict):
    seen = captured(*methods(is_shared=is_shared), sharing(is_asked))

    assert ettap.diagnose(seen).verdict == verdict


def test_fix_does_not_vouch_for_such_a_program():
    fix = ettap.fix(captured(*methods(), None))

    assert (fix.verified, fix.before.verdict) == (False, "faulty")


def test_files_do_not_say_whether_a_buffer_is_shared(tmp_path):
    modules, inputs = methods()
    for name, module in modules.items():
        torch.export.save(torch.export.export(module, inputs[name]), tmp_path / f"{name}.pt2")

    report = ettap.diagnose({name: tmp_path / f"{name}.pt2" for name in modules})

    assert (report.verdict, report.culprits) == ("inconclusive", [])
    assert "cannot tell whether they should" in report.doubts[0]
