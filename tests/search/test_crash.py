"""How few builds a crash takes, and that no clue can mislead the search."""

import os
from unittest import mock

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from torch import nn

import ettap
from benchmarks.crashes import crashing
from benchmarks.faults import Fault, backend_details, planted
from ettap.api import _opened
from ettap.errors import StageError
from ettap.jobs.builder import Builder
from ettap.passes.graph.nodes import op_name
from ettap.search.ablate import trials_of
from ettap.search.crash.search import CrashSearch
from tests.support.nets import Function, mlp
from tests.support.reports import named

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("overlapped")]


def raising(find):
    """XNNPACK raises if `find` has words for a partition's graph."""
    details = backend_details("xnnpack")
    preprocess = details.preprocess

    def spoiled(program, specs):
        if words := find(program.graph):
            raise ValueError(words)
        return preprocess(program, specs)

    return mock.patch.object(details, "preprocess", spoiled)


def has(graph, *operators):
    return set(operators) <= set(map(op_name, graph.nodes))


@pytest.mark.parametrize(("how", "builds"), [("named", 2), ("unnamed", 3), ("load", 3)])
def test_a_planted_crash(how, builds):
    with crashing("act", how):
        report = ettap.diagnose(*mlp())

    assert (named(report), report.builds) == ([("act", "backend")], builds)
    assert "others may fail too" in str(report)


def test_a_captured_error_names_its_node_too():
    model, inputs = mlp(wide=nn.Unflatten(1, (2, 8)), bad=nn.PReLU(2), flat=nn.Flatten())
    with ettap.capture() as captured, pytest.raises(Exception, match="ChannelsLast"):
        to_edge_transform_and_lower(
            torch.export.export(model, inputs), partitioner=[XnnpackPartitioner()]
        )

    report = ettap.diagnose(captured)

    assert (named(report), report.builds) == ([("bad", "backend")], 1)


def test_a_log_that_names_a_delegate_of_one_layer():
    bad = Function(lambda self, x: nn.functional.linear(x, self.w), w=nn.Parameter(torch.randn(6)))
    portable = Function(lambda self, x: x.erf())

    report = ettap.diagnose(
        *mlp(
            wide=nn.Linear(16, 6),
            erf=portable,
            bad=bad,
            back=Function(lambda self, x: x.erf().repeat(4)),
        )
    )

    assert (named(report), report.builds) == ([("bad", "backend")], 2)


def test_an_operator_that_the_error_names():
    report = ettap.diagnose(*mlp(middle=Function(lambda self, x: x - x.median())))

    assert (named(report), report.builds) == ([("middle", "export")], 2)


def test_a_compiler_that_aborts_leaves_its_place_behind():
    failed = StageError("It crashed with SIGABRT.", "lowering")

    with _opened(*mlp(), {}) as job, raising(lambda graph: has(graph, "tanh") and os.abort()):
        culprit = CrashSearch(Builder(job), trials_of(job, "forward"), failed).delegated_culprit()

    assert culprit.module == "act"


@pytest.mark.quick
def test_an_error_that_names_another_node():
    with raising(lambda graph: has(graph, "tanh") and "aten_linear_default_1 is bad"):
        report = ettap.diagnose(*mlp())

    assert (named(report), report.builds) == ([("act", "backend")], 4)


def refusing(operator, *, by_name):
    def put_out(graph):
        found = (node for node in graph.output_node().all_input_nodes if op_name(node) == operator)
        return next(
            (f"{node.name if by_name else 'It'} cannot be an output." for node in found), ""
        )

    return raising(put_out)


@pytest.mark.parametrize("by_name", [True, False])
def test_a_tap_that_the_backend_refuses_is_left_out(by_name):
    with refusing("tanh", by_name=by_name):
        report = ettap.diagnose(*mlp())

    assert (report.verdict, report.fidelity) == ("healthy", "bitwise")
    assert "With a tap on tanh in act the program fails at lowering" in report.notes[-1]


def test_a_tap_that_is_refused_in_every_block_costs_few_builds_and_hides_no_fault():
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(6)]
    with refusing("tanh", by_name=True), planted(Fault("3.0", size=0.1)):
        report = ettap.diagnose(nn.Sequential(*blocks).eval(), (torch.randn(2, 8),))

    assert (named(report), report.builds) == ([("3.0", "backend")], 6)
    assert "6 tap(s) were left out" in report.notes[-1]


def test_a_failure_that_no_choice_of_taps_cures_is_no_fault_of_the_model():
    def is_marked(graph):
        return any("ettap" in node.meta for node in graph.nodes) and "Unknown metadata."

    with raising(is_marked), pytest.raises(ettap.EttapError, match="Without taps it runs"):
        ettap.diagnose(*mlp())


def test_a_crash_that_needs_two_layers_names_both():
    with raising(lambda graph: has(graph, "tanh", "sigmoid") and "tanh is bad"):
        report = ettap.diagnose(*mlp(gate=nn.Sigmoid()))

    assert [(c.module, c.needs) for c in report.culprits] == [("gate", ("act",))]


def test_a_crash_that_does_not_come_again_blames_no_layer(tmp_path):
    def once(graph):
        is_first = not (tmp_path / "once").exists()
        (tmp_path / "once").touch()
        return is_first and "tanh is bad"

    with raising(once):
        report = ettap.diagnose(*mlp())

    assert (report.failure.stage, report.culprits) == ("lowering", [])
    assert "lowers when ettap makes it again" in report.doubts[0]


def test_a_pass_that_names_a_node_does_not_put_the_blame_on_the_backend():
    class Refuse(ExportPass):
        def call(self, module):
            for node in module.graph.nodes:
                assert op_name(node) != "tanh", "no"
            return super().call(module)

    assert named(ettap.diagnose(*mlp(), transform_passes=[Refuse()])) == [("act", "pass")]


def test_fix_mends_the_layers_that_the_diagnosis_did_not_look_for():
    with raising(lambda graph: (has(graph, "tanh") or has(graph, "sigmoid")) and "no"):
        fix = ettap.fix(*mlp(gate=nn.Sigmoid()))

    assert (fix.verified, sorted(fix.modules)) == (True, ["act", "gate"])
