"""Isolated work: without fork, from threads, and with what only the user's process has."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import psutil
import pytest
import torch
from executorch.backends.xnnpack.operators import node_visitor
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import ettap
from ettap._files import scratch
from ettap._processes import cause_of_death, line_of, words_of
from ettap.api import _opened
from ettap.search.ablate import trials_of
from ettap.workers.pool import isolated
from ettap.workers.shared_value import SharedValue, opened
from tests.support import wrong_cases
from tests.support.nets import mlp, residual
from tests.support.processes import ROOT, hanging_runner, left_behind, started
from tests.support.reports import named

pytestmark = pytest.mark.slow

WITHOUT_POSIX = """
import os, sys
from unittest import mock

import ettap
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from tests.support.nets import mlp

assert not hasattr(os, "fork")
print(ettap.diagnose(*mlp()).verdict)
print(ettap.diagnose(*mlp(), runner=sys.argv[1], repeat=1).verdict)

preprocess = XnnpackBackend.preprocess
def crashing(program, specs):
    targets = " ".join(str(node.target) for node in program.graph.nodes)
    return os.abort() if "aten.tanh" in targets else preprocess(program, specs)

model, inputs = mlp()
with mock.patch.object(XnnpackBackend, "preprocess", crashing):
    print(ettap.ablate(model[:2], inputs, workers=1).culprits[0].module)
print(ettap.ablate(model[:2], inputs, workers=1).verdict)
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.core
def test_a_diagnosis_a_runner_and_a_crash_search_need_no_posix(tmp_path, own):
    support = ROOT / "tests" / "support"
    words = [sys.executable, "-c", WITHOUT_POSIX, own]

    said, errors = started(words, tmp_path, support / "without_posix").communicate()

    assert said.split() == ["healthy", "healthy", "act", "healthy"], errors
    assert left_behind(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="Only there does a worker fork.")
def test_only_a_worker_forks_and_only_with_one_thread():
    def pids(prepare):
        with scratch() as folder:
            return [isolated(f, prepare, folder, 60).result for f in (os.getpid, os.getppid)]

    with mock.patch.object(os, "fork", side_effect=AssertionError):
        assert named(ettap.diagnose(*wrong_cases.fails_to_lower())) == [("bad", "backend")]
    _, worker = pids(int)
    assert worker != os.getpid()
    assert pids(partial(exec, "import threading; threading.Timer(99, int).start()")) == [
        worker,
        os.getpid(),
    ]
    psutil.Process(worker).kill()


def test_from_several_threads():
    cases, barrier = [mlp() for _ in range(4)], threading.Barrier(4)

    def verdict(case):
        barrier.wait()
        return ettap.diagnose(*case).verdict

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(verdict, cases)) == ["healthy"] * 4


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(8, 8), nn.Buffer(torch.zeros(8))

    def forward(self, x):
        self.total.add_(x.sum(0))
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.layer(x) + self.total,))


@pytest.mark.core
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (residual, {"quantize": "int8"}),
        (mlp, {"dynamic_shapes": ({0: torch.export.Dim("rows", max=9)},)}),
        (lambda: (Branching().eval(), (torch.randn(2, 8),)), {}),
    ],
)
def test_graphs_that_were_sent_lower_to_the_same_bytes(case, options):
    with _opened(*case(), options, "lower") as job:
        lowering, exported = job.lowering, job.methods["forward"].subject.exported
        edge = trials_of(job, "forward").edge
        parcel = SharedValue.of((exported, edge), [])
        with opened(parcel.path) as (sent, sent_edge):
            for make, own, other in (
                (lowering.program, exported, sent),
                (lowering.from_edge, edge, sent_edge),
            ):
                assert make({"forward": other}).buffer == make({"forward": own}).buffer


def test_generated_classes_of_a_library_are_not_taken_for_the_users():
    pytest.importorskip("coremltools")

    parcel = SharedValue.of("value", [])

    with opened(parcel.path) as value:
        assert value == "value"


def test_a_fault_that_only_this_process_has_is_still_found():
    visitors = node_visitor._node_visitor_dict
    without_tanh = {name: each for name, each in visitors.items() if "tanh" not in name}

    with (
        mock.patch.dict(visitors, without_tanh, clear=True),
        pytest.warns(ettap.EttapWarning, match="a worker lowers the model otherwise"),
    ):
        found = ettap.ablate(*mlp(), workers=1)

    assert named(found) == [("act", "backend")]


def test_a_partitioner_that_cannot_be_pickled():
    partitioner = XnnpackPartitioner()
    partitioner.steps = (each for each in "ab")

    with pytest.warns(ettap.EttapWarning, match="lowered in this process.*generator"):
        found = ettap.ablate(*wrong_cases.fails_to_lower(), partitioner=partitioner)

    assert named(found) == [("bad", "backend")]


def test_a_hanging_runner_is_no_fault_of_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))

    with pytest.raises(ettap.EttapError, match=r"(?s)did not finish within 3 s.*Check the runner"):
        ettap.ablate(*mlp(), runner=hanging_runner(tmp_path), timeout=3)

    commands = (" ".join(each.cmdline()) for each in psutil.Process().children(recursive=True))
    assert (tmp_path / "starts").read_text() == "xx"
    assert not any("hang.py" in command for command in commands)


def test_nor_is_a_time_limit_that_no_trial_can_keep():
    with pytest.raises(ettap.EttapError, match="Raise the timeout"):
        ettap.ablate(*mlp(), timeout=0.01, workers=1)


def test_commands_and_crashes_as_windows_has_them():
    with mock.patch.object(sys, "platform", "win32"):
        words = words_of(r'C:\tools\run.exe "D:\my models\{pte}"')
        assert words == [r"C:\tools\run.exe", r"D:\my models\{pte}"]
        assert words_of(line_of(words)) == words
    assert (cause_of_death(0xC0000005), cause_of_death(3)) == ("exception 0xC0000005", None)
