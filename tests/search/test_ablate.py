import json
import operator
import os
import signal
import time
from concurrent.futures import Executor, Future
from unittest import mock

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig

import ettap
from benchmarks.faults import Fault, backend_details, planted
from ettap.passes.graph.nodes import op_name
from ettap.search.outcome import Outcome, in_worker
from ettap.workers.shared_value import SharedValue
from tests.support import wrong_cases
from tests.support.cluster import dask_client
from tests.support.nets import mlp, with_a_table
from tests.support.reports import named

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def lowering_with(op, misbehave):
    """XNNPACK does this when it is given `op`."""
    details = backend_details("xnnpack")
    preprocess = details.preprocess

    def spoiled(program, specs):
        if op in map(op_name, program.graph.nodes):
            misbehave()
        return preprocess(program, specs)

    return mock.patch.object(details, "preprocess", spoiled)


@pytest.mark.parametrize(
    ("case", "stage", "words", "builds"),
    [
        (wrong_cases.fails_to_lower, "lowering", "NHWC", 2),
        (wrong_cases.fails_to_execute, "execute", "xnn_status", 3),
    ],
)
def test_diagnose_falls_back_on_it(case, stage, words, builds):
    report = ettap.diagnose(*case())

    assert (report.verdict, named(report)) == ("faulty", [("bad", "backend")])
    assert (report.failure.stage, report.builds) == (stage, builds)
    assert words in report.failure.message
    assert words in str(report)


def test_a_fault_that_needs_two_operators():
    model, inputs = wrong_cases.wrong_axis()
    wrong_cases.skip_unless_wrong(model, inputs)

    found = ettap.ablate(model, inputs, workers=1)

    assert [(c.module, c.needs) for c in found.culprits] == [("bad", ("first",))]
    assert (found.failure, found.counts["convolution"].delegated) == (None, 2)
    assert str(found).startswith(
        "FAULTY: bad makes the outputs wrong when it is on XNNPACK together"
    )


@pytest.mark.quick
def test_a_native_crash_is_a_result():
    with lowering_with("tanh", os.abort):
        found = ettap.ablate(*mlp(), workers=1)

    assert (named(found), found.failure.stage) == ([("act", "backend")], "lowering")
    assert "SIGABRT" in found.failure.message


def test_a_hang_is_a_result():
    outcome = in_worker(operator.call, SharedValue.of(lambda: time.sleep(60), []), timeout=0.2)

    assert outcome == Outcome("lowering", "It did not finish within 0.2 s.", 0.2)


def test_a_trial_whose_process_is_killed_is_made_again(tmp_path):
    def work():
        if not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return Outcome("passed")

    assert in_worker(operator.call, SharedValue.of(work, []), timeout=60) == Outcome("passed")


def test_a_portable_kernel_that_refuses_its_input_is_named():
    x = torch.randn(1, 3, 4, 4).to(memory_format=torch.channels_last)
    layers = torch.nn.Tanh(), torch.nn.GroupNorm(1, 3), torch.nn.Sigmoid()

    report = ettap.diagnose(*wrong_cases.between(*layers, x))

    assert (named(report), report.failure.stage) == ([("bad", "kernel")], "execute")
    assert report.builds == 2


def test_a_failure_is_kept_where_a_selector_matches_no_part_of_the_model():
    partitioner = ettap.ExcludingPartitioner(XnnpackPartitioner(), ettap.taps.modules("last"))
    config = ExecutorchBackendConfig(passes=[lambda graph: 1 / 0])

    report = ettap.diagnose(*mlp(), partitioner=partitioner, backend_config=config)

    assert (report.verdict, report.culprits) == ("faulty", [])
    assert "ZeroDivisionError" in report.failure.message


def test_a_runner_that_always_fails_blames_no_layer():
    with pytest.raises(ettap.EttapError, match=r"(?s)exit code 1.*with nothing delegated too"):
        ettap.diagnose(*mlp(), runner="false {pte} {output}")


class Dying(Executor):
    """Runs so many trials, and is then lost."""

    def __init__(self, trials):
        self.left, self.made = trials, []

    def submit(self, work, names):
        future = Future()
        if len(self.made) == self.left:
            future.set_exception(ConnectionError("gone"))
        else:
            self.made.append(names)
            future.set_result(work(names))
        return future


def test_an_interrupted_search_resumes(tmp_path):
    model, inputs = wrong_cases.fails_to_lower()
    first, second = Dying(3), Dying(99)
    with pytest.raises(ettap.EttapError, match="finished trials are kept"):
        ettap.ablate(model, inputs, executor=first, workers=1)
    (journal,) = (tmp_path / "cache" / "ettap").iterdir()
    with journal.open("a") as file:
        file.write('{"delegated": ["aten_')

    found = ettap.ablate(model, inputs, executor=second, workers=1)

    assert (named(found), found.resumed) == ([("bad", "backend")], 3)
    assert set(first.made).isdisjoint(second.made)
    assert not journal.exists()


def test_a_journal_alone_makes_nothing_healthy(tmp_path):
    model, inputs, journal = *mlp(), tmp_path / "j"
    assert ettap.ablate(model, inputs, journal=journal).verdict == "healthy"

    with lowering_with("tanh", lambda: 1 / 0):
        assert ettap.ablate(model, inputs, journal=journal).verdict == "faulty"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("my notes", "is no journal"),
        (json.dumps({"format": "ettap-journal", "version": 1, "search": "0"}), "another model"),
    ],
)
def test_another_file_is_not_taken_for_the_journal(text, message, tmp_path):
    (tmp_path / "j").write_text(text)

    with pytest.raises(ettap.EttapError, match=message):
        ettap.ablate(*mlp(), journal=tmp_path / "j")

    assert (tmp_path / "j").read_text() == text


def test_on_a_dask_cluster_that_loses_its_worker(tmp_path):
    with dask_client() as client:
        (worker,) = client.run(os.getpid).values()

        def kill_it_once(step):
            if step.endswith("(trial 3)"):
                os.kill(worker, signal.SIGKILL)

        found = ettap.ablate(
            *wrong_cases.fails_to_lower(),
            executor=client,
            workers=1,
            journal=tmp_path / "j",
            progress=kill_it_once,
        )

        assert worker not in client.run(os.getpid).values()
    assert named(found) == [("bad", "backend")]
    assert len((tmp_path / "j").read_text().splitlines()) == 1 + found.trials


@pytest.mark.parametrize(
    "faults",
    [
        [("table", "operator")],
        [("second.fc", "weight")],
        [("table", "operator"), ("second.fc", "weight")],
    ],
)
def test_a_table_of_constants_is_blamed_for_its_own_fault_and_no_other(faults):
    with planted(*(Fault(module, kind, size=0.3) for module, kind in faults)):
        found = ettap.ablate(*with_a_table())

    assert {culprit.module for culprit in found.culprits} == dict(faults).keys(), found


@pytest.mark.parametrize("search", [ettap.ablate, ettap.diagnose])
def test_of_a_tables_operators_the_one_that_fails_is_named(search):
    with lowering_with("sigmoid", lambda: 1 / 0):
        found = search(*with_a_table())

    assert [(culprit.module, culprit.ops) for culprit in found.culprits] == [
        ("table", ("sigmoid",))
    ]
