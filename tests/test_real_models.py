"""Real models on the real runtime: `make test-models`."""

import pytest

import ettap
from benchmarks.faults import Fault, planted
from benchmarks.models import MODELS
from tests.support.lowering import (
    compute_operators,
    inspector,
    lower,
    lower_tapped,
    quantized,
    rows,
    same_bits,
)

pytestmark = pytest.mark.models


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["resnet18", "minilm", "mobilenetv2"])
def test_default_taps_change_nothing_and_each_has_a_stock_row(name, precision, tmp_path):
    model, inputs = MODELS[name]()
    if precision == "int8":
        model = quantized(model, inputs)

    plain, tapped = lower(model, inputs), lower_tapped(model, inputs)

    result = ettap.run(tapped, inputs, taps_as_outputs=True)
    assert same_bits(ettap.run(tapped, inputs), ettap.run(plain, inputs))
    assert compute_operators(tapped) == compute_operators(plain)
    reader = inspector(tapped, inputs, tmp_path)
    stock = reader.calculate_numeric_gap("SNR")
    named = reader.calculate_numeric_gap(ettap.comparator())
    assert len(stock) == len(result.taps) >= 28
    assert same_bits(named.runtime_intermediate_output, result.taps.values())
    lowest = min(gap for (gap,) in named.gap)
    print(f"{name} {precision}: {len(stock)} rows, the lowest at {lowest:.0f} dB")
    assert precision == "int8" or lowest > 90


def test_a_fault_in_resnet18_leaves_upstream_and_sibling_rows_clean(tmp_path):
    model, inputs = MODELS["resnet18"]()
    with planted(Fault("layer3.0.conv2", size=0.01)):
        program = lower_tapped(model, inputs)

    table = rows(program, inputs, tmp_path)

    own = list(table.module).index("layer3.0.conv2")
    assert table.gap[own] < 50
    assert table.gap[:own].min() > 90
    assert table[table.module == "layer3.0.downsample.0"].gap.item() > 90
