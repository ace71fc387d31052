import copy
import re

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ettap
from ettap import metrics
from ettap.fixing.procedure import checked_size
from ettap.recording.apply import FixApplier
from ettap.report.fix_file import FixFile, Recipe
from tests.support import lossy
from tests.support.lowering import lower
from tests.test_cli import command

pytestmark = pytest.mark.slow


def per_tensor():
    config = xq.get_symmetric_quantization_config(is_per_channel=False)
    return xq.XNNPACKQuantizer().set_global(config)


def by_pt2e(model, inputs, quantizer):
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
    prepared(*inputs)
    return lower(convert_pt2e(prepared), inputs)


def applied(fix, export, tmp_path):
    fix.save(tmp_path / "fix.json")
    with FixApplier(FixFile.load(tmp_path / "fix.json")).watching():
        return export()


def test_one_switch_of_the_recipe_comes_before_any_layer(tmp_path):
    model, inputs = lossy.one_loud_channel()
    with ettap.capture() as captured:
        by_pt2e(model, inputs, per_tensor())

    fix = ettap.fix(captured, metric=metrics.sqnr, min_score=25)

    assert (fix.verified, fix.recipe, fix.in_float, fix.finer) == (True, Recipe(True), (), ()), fix
    assert "is_per_channel=True" in str(fix)
    assert fix.before.loss.is_faithful  # A bias that is rounded to so coarse a scale is no fault.
    exec(fix.code, script := {"quantizer": per_tensor()})
    assert by_pt2e(model, inputs, script["quantizer"]).buffer == fix.program.buffer
    again = applied(fix, lambda: by_pt2e(model, inputs, per_tensor()), tmp_path)
    assert again.buffer == fix.program.buffer


def test_a_switch_that_does_not_help_is_left_alone():
    model, inputs, _ = lossy.boxes_and_scores()

    fix = ettap.fix(model, inputs, quantize=per_tensor(), metric=metrics.sqnr, min_score=28)

    assert (fix.verified, fix.recipe) == (True, Recipe()), fix


def test_another_observer():
    """The histogram clips the rare large values, which are all that the outputs depend on."""
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3))).eval()
    x = torch.randn(4096, 8)
    calibration = [(torch.randn(4096, 8),) for _ in range(16)] + [(x,)]
    x[0] = 40
    options = {"metric": lambda a, b: metrics.sqnr(a[0], b[0]), "min_score": 30}

    fix = ettap.fix(model, (x,), quantize="int8", calibration=calibration, **options)

    assert (fix.verified, fix.recipe, fix.ranges) == (True, Recipe(observer="minmax"), {}), fix


def test_smaller_groups(tmp_path):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2))).eval()
    for layer in model:
        layer.weight.data[:, 32:] /= 20
    x = torch.randn(8, 256)
    x[:, :32] = 0

    def export():
        config = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(256))
        quantize_(own := copy.deepcopy(model), config)
        return lower(own, (x,))

    with ettap.capture() as captured:
        export()
    fix = ettap.fix(captured, metric=metrics.sqnr, min_score=18)

    assert (fix.verified, fix.recipe, fix.finer) == (True, Recipe(group_size=32), ()), fix
    assert applied(fix, export, tmp_path).buffer == fix.program.buffer


def wide():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))).eval()
    model[2].weight.data[:, 0], model[1].weight.data[0], model[1].bias.data[0] = 3, 0, 0
    return model, (torch.randn(8, 128),)


def test_a_larger_budget_scores_better_and_each_is_met():
    model, inputs = wide()
    budgets = [90 * 2**10, 130 * 2**10, 2**20]

    fixes = [ettap.fix(model, inputs, quantize="int8", max_size=size) for size in budgets]

    for fix, budget in zip(fixes, budgets, strict=True):
        assert fix.verified and len(fix.program.buffer) == fix.cost_after.size <= budget, fix
    small, middle, large = (fix.after.loss.sqnr for fix in fixes)
    assert small + 10 < middle < 100 < large and fixes[1].in_float == ("2",)
    assert fixes[1].cost_float.size == len(lower(model, inputs).buffer)
    assert (fixes[1].cost_float.delegated, fixes[1].cost_after.layers) == (4, 4)
    assert "ettap.backends" not in fixes[1].code
    exec(fixes[1].code, script := {"quantizer": ettap.stock_quantizer("int8")})
    assert by_pt2e(model, inputs, script["quantizer"]).buffer == fixes[1].program.buffer


@pytest.mark.parametrize(
    ("size", "said"),
    [("130KiB", "cannot both be met.* takes about 26\\d.* KiB"), ("20kB", "max_size is 19.53 KiB")],
)
def test_a_budget_that_cannot_be_met_gives_no_code(size, said):
    options = {"quantize": "int8", "metric": metrics.sqnr, "min_score": 80}

    fix = ettap.fix(*wide(), max_size=size, **options)

    assert (fix.verified, fix.code, fix.program) == (False, "", None)
    assert re.search(said, fix.stopped) and "import ettap" not in str(fix), fix


@pytest.mark.quick
def test_a_size_as_people_type_it():
    sizes = ["6MiB", "6 mib", " 6.5MB", "6291456", 6 * 2**20, 6.0 * 2**20]

    assert list(map(checked_size, sizes)) == [6 * 2**20] * 2 + [6_500_000] + [6 * 2**20] * 3
    for unclear in ("6", "6,5MB", "1,500 KB", -1, "big", float("inf")):
        with pytest.raises(ettap.EttapError, match="has a unit"):
            checked_size(unclear)


LOOPS = """
import torch, ettap
from tests.support import lossy
torch.manual_seed(0)
model, inputs, _ = lossy.outlying_weights()
build = lambda: (model, inputs)
tuning = lambda run: ettap.metrics.sqnr(model(*inputs), run(*inputs))
other = inputs[0].flip(0) * 0.9
held_out = lambda run: ettap.metrics.sqnr(model(other), run(other))
"""


def test_a_second_evaluate_scores_held_out_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loops.py").write_text(LOOPS)
    flags = ["--evaluate", "loops.py:tuning", "--evaluate", "loops.py:held_out"]

    result = command("fix", "loops.py:build", "--quantize", "int8", *flags, "--min-score", 28)

    assert result.exit_code == 0, result.output
    assert "On data that the search has not seen, the lowered program scores" in result.stdout
