"""The interpreter gives what the module gives, and changes nothing."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ettap
from ettap.eager.dequantize import dequantized
from ettap.eager.interpreter import Interpreter, evaluate, functional
from ettap.passes.graph.nodes import module_of
from tests.support.nets import Counter, Function, mlp

COUNTER = Counter(1)
EXPORTED = torch.export.export(COUNTER, (torch.zeros(2, 4),))


@pytest.mark.parametrize(
    "program", [EXPORTED, functional(EXPORTED)], ids=["in place", "functional"]
)
@given(count=st.integers(1, 4))
def test_calls_carry_the_state_on_and_each_run_starts_afresh(program, count):
    calls, module = [[torch.randn(2, 4)] for _ in range(count)], copy.deepcopy(COUNTER)
    graph = Interpreter(program)

    runs = [graph.results(calls) for _ in range(2)]

    expected = [[module(*call)] for call in calls]
    torch.testing.assert_close(runs, [expected, expected], rtol=0, atol=0)
    assert torch.equal(program.state_dict["total"], torch.ones(2, 4))


def test_an_input_that_the_model_writes_to_stays_the_callers():
    x = torch.ones(3)
    graph = Interpreter(torch.export.export(Function(lambda self, x: x.mul_(2) + 1), (x.clone(),)))

    assert (graph.results([[x]])[0][0].tolist(), x.tolist()) == ([3, 3, 3], [1, 1, 1])


def test_a_value_that_is_put_in_reaches_the_outputs():
    model, (x,) = mlp()
    graph = Interpreter(torch.export.export(model, (x,)))

    def silenced(call, node, values):
        return evaluate(node, values) * (module_of(node) != "act")

    torch.testing.assert_close(graph.results([[x]], silenced)[0][0], model.last.bias.expand(4, 4))


def test_an_input_that_pytorch_refuses_names_the_layer():
    graph = Interpreter(torch.export.export(*mlp()))

    with pytest.raises(ettap.EttapError, match="module 'first'"):
        graph.results([[torch.ones(4, 3)]])


@settings(max_examples=20)
@given(
    st.integers(0, 99), st.sampled_from([torch.int8, torch.uint8, torch.int32]), st.integers(0, 1)
)
def test_a_large_weight_is_dequantized_to_pytorchs_bits(seed, dtype, axis):
    import torch.ao.quantization.fx._decomposed

    random, ops = torch.Generator().manual_seed(seed), torch.ops.quantized_decomposed
    limits = (
        (0, 2**16 - 1) if dtype == torch.int32 else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    weight = torch.randint(*limits, (256, 256), generator=random).to(dtype)
    scales, zeros = torch.rand(256, generator=random), torch.randint(9, (256,), generator=random)
    cases = {"dequantize_per_tensor": (weight, 1 / (seed + 3), seed, *limits, dtype)}
    if dtype != torch.int32:
        cases["dequantize_per_channel"] = weight, scales, zeros, axis, *limits, dtype

    for name, args in cases.items():
        assert torch.equal(dequantized(name, args, {}), getattr(ops, name)(*args))
