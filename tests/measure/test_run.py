"""Measuring a trace that is made by hand: a value is held against its own inputs only."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ettap.eager.interpreter import Interpreter, evaluate
from ettap.etrecord.describe import describe
from ettap.measure.outputs import ExpectedOutputs
from ettap.measure.run import measure
from ettap.passes.graph.nodes import module_of
from ettap.targets.trace import Trace, TracedCall
from tests.support.lowering import lower_tapped
from tests.support.nets import mlp

LAYERS = ["first", "act", "last"]


@pytest.fixture(scope="module")
def record():
    return describe(lower_tapped(*mlp()), "forward")


def measured(record, wrong, factor):
    """Of a runtime that computes as PyTorch does, but scales one layer's result."""
    graph, call, taps = Interpreter(record.reference), [torch.randn(4, 8)], {}
    observed = {name for _, _, name in record.manifest.observed()}

    def visit(index, node, values):
        value = evaluate(node, values)
        if node.name in observed:
            value = value * (factor if module_of(node) == wrong else 1)
            taps[node.name] = value.clone()
        return value

    with torch.no_grad():
        (outputs,) = graph.results([call], visit)
        run = measure(record, Trace([TracedCall(call, taps, outputs)]), None, None)
    return {each.row.module: each for each in run.measurements if each.row and not each.skips}


@given(wrong=st.sampled_from(LAYERS), digits=st.integers(1, 3))
def test_local_error_is_in_one_layer_and_accumulated_error_in_all_behind_it(record, wrong, digits):
    found = measured(record, wrong, 1 + 10**-digits)

    assert [name for name in LAYERS if found[name].excess > 1] == [wrong]
    assert found[wrong].row.local.sqnr == pytest.approx(20 * digits, abs=0.01)
    drifted = [name for name in LAYERS if found[name].row.accumulated.sqnr < 100]
    assert drifted == LAYERS[LAYERS.index(wrong) :]


def test_a_right_run_has_no_excess(record):
    assert all(each.excess <= 1 for each in measured(record, None, 1).values())


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda y: y.double().float(), None),
        (lambda y: y * 1.01, "further from PyTorch's"),
        (lambda y: y / 0, "NaN or Inf"),
        (lambda y: y[:2], "have shape [2, 4]"),
    ],
)
def test_what_is_wrong_with_whole_outputs(change, said):
    model, (x,) = mlp()
    with torch.no_grad():
        expected = ExpectedOutputs(Interpreter(torch.export.export(model, (x,))), [[x]])
        problem = expected.problem([[change(model(x))]])

    assert problem is None if said is None else said in problem
