"""On any graph and for any taps, each tapped value is the eager value of its node."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ettap
from ettap import taps
from ettap.etrecord.etrecord import load_record
from ettap.passes.graph.nodes import is_call, module_of
from tests.support.lowering import compute_operators, lower_tapped, rows, same_bits
from tests.support.random_graphs import lower_plainly, random_graphs, random_inputs

pytestmark = [
    pytest.mark.core,
    pytest.mark.filterwarnings("ignore::ettap.EttapWarning"),
    pytest.mark.slow,
]


@given(model=random_graphs(), data=st.data())
def test_every_tapped_value_is_its_nodes_eager_value(model, data):
    inputs = random_inputs()
    lower_plainly(model, inputs)
    chosen = data.draw(st.sets(st.integers(0, len(model.steps) - 1))) | {0}
    selector = taps.modules(*(f"layers.{index}" for index in chosen))
    forced = data.draw(st.booleans())
    program = lower_tapped(model, inputs, taps.everything() & selector if forced else selector)

    with tempfile.TemporaryDirectory() as folder:
        table = rows(program, inputs, Path(folder))
        reference = load_record(Path(folder, "m.etrecord")).reference
    as_outputs = ettap.run(program, inputs, taps_as_outputs=True).taps

    assert list(table.node) == list(as_outputs)
    assert same_bits(table.runtime_intermediate_output, as_outputs.values())
    for row in table.itertuples():
        torch.testing.assert_close(
            row.runtime_intermediate_output, row.aot_intermediate_output, atol=1e-4, rtol=1e-4
        )
    # The same again, against the module itself and not the record's graph.
    operators = filter(is_call, reference.graph.nodes)
    last_of_layer = {module_of(node).split(".")[1]: node.name for node in operators}
    for index, value in enumerate(model.values(*inputs)[2:]):
        name = last_of_layer.get(str(index))
        if name in as_outputs or (forced and index in chosen and model.steps[index][0] != "clone"):
            torch.testing.assert_close(as_outputs[name], value, atol=1e-4, rtol=1e-4)


@given(model=random_graphs())
def test_default_taps_change_no_bit_and_no_operator(model):
    inputs = random_inputs()
    plain, expected = lower_plainly(model, inputs)

    tapped = lower_tapped(model, inputs)

    assert compute_operators(tapped) == compute_operators(plain)
    assert same_bits(ettap.run(tapped, inputs), expected)
