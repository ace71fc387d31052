import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap.eager.metrics import compare
from tests.support import wrong_cases
from tests.support.lowering import lower
from tests.support.nets import mlp, with_a_table
from tests.support.spoiling import Rewrite, aten


def sqnr(reference, actual):
    return compare(reference=reference, actual=actual).sqnr


@pytest.mark.slow
def test_the_lines_to_paste_mend_an_independent_lowering():
    model, inputs = wrong_cases.lost_activation()
    wrong_cases.skip_unless_wrong(model, inputs)

    fix = ettap.fix(model, inputs)

    assert (fix.verified, fix.modules, fix.needs) == (True, ("bad.1",), ("first", "bad.0"))
    assert (fix.cost_before.delegates, fix.cost_after.delegates) == (1, 2)
    assert fix.cost_after.seconds > 0
    exec(fix.code, script := {"partitioner": XnnpackPartitioner()})
    for partitioner in (script["partitioner"], fix.partitioner):
        (actual,) = ettap.run(lower(model, inputs, [partitioner]), inputs)
        torch.testing.assert_close(actual, model(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("module, kind", [("table", "operator"), ("first.fc", "weight")])
def test_a_fault_in_or_after_a_table_of_constants_is_mended(module, kind):
    with planted(Fault(module, kind, size=0.3)):
        fix = ettap.fix(*with_a_table())

    assert (fix.verified, fix.modules) == (True, (module,)), fix


@pytest.mark.slow
def test_with_a_metric_it_stops_once_that_is_met():
    model, inputs = mlp()

    with planted(Fault("first", size=0.001), Fault("last", size=0.3)):
        fix = ettap.fix(model, inputs, metric=sqnr, min_score=40)

    assert (fix.verified, fix.modules) == (True, ("last",))
    assert [module for module, _ in fix.ranking] == ["last", "first"]
    assert fix.ranking[0][1] > 40 > fix.ranking[1][1]


@pytest.mark.slow
def test_a_quantization_culprit_is_kept_in_float():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))).eval()
    model[1].weight.data[:, 0] = 60  # One huge weight in each row leaves no steps for the others.
    model[0].weight.data[0], model[0].bias.data[0] = 0, 0

    fix = ettap.fix(model, (torch.randn(32, 16),), quantize="int8", metric=sqnr, min_score=28)

    assert (fix.verified, fix.in_float, fix.modules) == (True, ("1",), ())
    assert fix.before.outputs.score < 28 < fix.after.outputs.score
    assert "ettap.ExcludingQuantizer(quantizer, modules('1'))" in fix.code
    assert {row.precision for row in fix.after.rows if row.module == "2"} == {"int8"}


@pytest.mark.slow
def test_a_fix_that_does_not_help_is_reported_as_such():
    spoil = Rewrite(aten.tanh.default, lambda call, x: call(aten.sigmoid.default, x))

    with planted(Fault("last")):
        fix = ettap.fix(*mlp(), transform_passes=[spoil])

    assert (fix.verified, fix.modules) == (False, ("last",))
    assert str(fix).startswith("NOT FIXED: keeping last off the delegate did not help enough: act")
