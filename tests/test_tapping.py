"""The wrapper changes nothing but the delegates' outputs."""

import operator

import pytest
import torch
from executorch.backends.xnnpack.partition.config.gemm_configs import LinearConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch import nn

import ettap
from ettap import taps
from ettap.errors import MissingTapError
from ettap.passes.place_taps import repeated_taps
from tests.support.lowering import (
    compute_operators,
    delegates,
    lower,
    lower_tapped,
    quantized,
    rows,
    same_bits,
    tapping,
)
from tests.support.nets import Function, mlp, net

pytestmark = pytest.mark.core


def outputs_of(program):
    return [
        [node.name for node in module.original_module.graph.output_node().args[0]]
        for module in delegates(program)
    ]


def assert_undisturbed(plain, tapped, inputs):
    assert compute_operators(tapped) == compute_operators(plain)
    assert same_bits(ettap.run(tapped, inputs), ettap.run(plain, inputs))
    assert sum(map(len, outputs_of(tapped))) > sum(map(len, outputs_of(plain)))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "dynamic"])
def test_default_taps_leave_results_and_operators_alone(precision):
    model, inputs = mlp(middle=nn.Linear(16, 16)) if precision == "dynamic" else net()
    if precision == "fp16":
        model, inputs = model.half(), (inputs[0].half(),)
    elif precision != "fp32":
        model = quantized(model, inputs, is_dynamic=precision == "dynamic")

    assert_undisturbed(lower(model, inputs), lower_tapped(model, inputs), inputs)


def test_to_edge_then_to_backend_keeps_decomposed_linear_layers_whole(tmp_path):
    model, _ = mlp(middle=nn.Linear(16, 16), gate=nn.ReLU())
    inputs = (torch.randn(2, 3, 8),)
    edge = to_edge(torch.export.export(model, inputs))

    tapped = edge.to_backend(tapping()).to_executorch()

    assert_undisturbed(edge.to_backend(XnnpackPartitioner()).to_executorch(), tapped, inputs)
    table = rows(tapped, inputs, tmp_path)
    assert list(table.module) == ["first", "act", "middle", "last"]
    assert table.gap.min() > 90


@pytest.mark.parametrize("wrapped", [(True, True), (True, False), (False, True)])
def test_a_list_of_partitioners(wrapped, tmp_path):
    model, inputs = mlp(a=nn.Linear(16, 16), b=nn.Linear(16, 16), c=nn.Sigmoid(), d=nn.Tanh())

    def partitioners():
        return [XnnpackPartitioner(configs=[LinearConfig]), XnnpackPartitioner()]

    mixed = [
        ettap.TappingPartitioner(p) if w else p
        for p, w in zip(partitioners(), wrapped, strict=True)
    ]
    tapped = lower(model, inputs, mixed)

    assert_undisturbed(lower(model, inputs, partitioners()), tapped, inputs)
    table = rows(tapped, inputs, tmp_path)
    assert len(table) == 5 + sum(wrapped)
    assert table.gap.min() > 90


def test_one_wrapper_serves_several_methods_and_models(tmp_path):
    (conv, conv_inputs), (dense, dense_inputs) = net(), mlp()
    wrapper = tapping()
    methods = {
        "image": torch.export.export(conv, conv_inputs),
        "table": torch.export.export(dense, dense_inputs),
    }

    both = to_edge_transform_and_lower(methods, partitioner=[wrapper]).to_executorch()
    again = lower(dense, dense_inputs, [wrapper])

    image = rows(both, conv_inputs, tmp_path, "image")
    assert list(image.module) == ["stem", "pool", "left", "right", "", "", "head"]
    assert image.gap.min() > 90
    assert list(rows(both, dense_inputs, tmp_path, "table").module) == ["first", "act", "last"]
    assert list(rows(again, dense_inputs, tmp_path).module) == ["first", "act", "last"]


def test_a_node_inside_a_fused_group_moves_to_its_end():
    model, inputs = net()

    with pytest.warns(ettap.EttapWarning, match=r"\(stem\) -> aten_relu_default"):
        program = lower_tapped(model, inputs, taps.modules("stem"))

    assert outputs_of(program) == [["aten_relu_default", "aten_convolution_default_3"]]


def test_everything_forces_a_tap_inside_a_fused_group():
    model, inputs = net()

    with pytest.warns(ettap.EttapWarning, match="split a fused group"):
        program = lower_tapped(model, inputs, taps.everything() & taps.modules("stem"))

    assert outputs_of(program) == [["aten_convolution_default", "aten_convolution_default_3"]]
    assert compute_operators(program) != compute_operators(lower(model, inputs))


@pytest.mark.filterwarnings("ignore::ettap.EttapWarning")
@pytest.mark.parametrize("selector", [None, taps.everything()], ids=["default", "everything"])
def test_a_node_and_its_copy_are_one_tap(selector, tmp_path):
    def forward(self, x):
        h = self.proj(x)
        return torch.sigmoid(h.clone().clone()) + h, torch.tanh(h).clone()

    model, inputs = Function(forward, proj=nn.Linear(4, 4)), (torch.randn(2, 4),)

    table = rows(lower_tapped(model, inputs, selector), inputs, tmp_path)

    assert sorted(table.op) == ["add", "linear", "sigmoid", "tanh"]
    assert table.gap.min() > 90


def test_weights_are_never_tapped():
    model, inputs = mlp()

    with pytest.raises(ettap.EttapError, match="weights"), pytest.warns(ettap.EttapWarning):
        lower_tapped(quantized(model, inputs), inputs, taps.ops("dequantize_per_channel"))


def test_a_tap_in_an_unwrapped_partitioners_delegate_is_an_error(tmp_path):
    model, inputs = mlp(gate=nn.Sigmoid())
    first = tapping(taps.modules("act"), configs=[LinearConfig])
    program = lower(model, inputs, [first, XnnpackPartitioner()])

    with pytest.raises(MissingTapError, match=r"'act'.*Wrap that partitioner"):
        ettap.save_etrecord(program, tmp_path / "m.etrecord", inputs)
    assert not list(tmp_path.iterdir())


def test_a_tap_that_lowering_drops_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("ettap.partitioner_wrappers.tapping.add_sinks", lambda *args: None)
    model, inputs = net()

    with pytest.raises(MissingTapError, match="6 tap"):
        ettap.save_etrecord(lower_tapped(model, inputs), tmp_path / "m.etrecord", inputs)


class UnheardOfBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program, compile_specs):
        return PreprocessResult(processed_bytes=b"opaque")


class TakeAll(Partitioner):
    def partition(self, exported_program):
        for node in exported_program.graph.nodes:
            is_foreign = "delegate" in str(node.target) or (
                node.target is operator.getitem and "delegate" in node.args[0].name
            )
            if node.op == "call_function" and not is_foreign:
                node.meta["delegation_tag"] = "all"
        return PartitionResult(exported_program, {"all": DelegationSpec("UnheardOfBackend", [])})


def test_an_unknown_backend_gets_the_generic_rules():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.SiLU(), nn.Linear(5, 5), nn.GELU(), nn.Softmax(1)
    )

    program = lower(model.eval(), (torch.randn(1, 3, 5, 5),), [ettap.TappingPartitioner(TakeAll())])

    assert outputs_of(program) == [
        ["aten_mul_tensor", "aten_gelu_default", "aten__softmax_default"]
    ]


def test_a_later_partitioner_finds_no_sinks_to_claim():
    model, inputs = net()

    program = lower(model, inputs, [tapping(), TakeAll()])

    plain = lower(model, inputs, [XnnpackPartitioner(), TakeAll()])
    assert len(delegates(program)) == len(delegates(plain)) == 3
    assert outputs_of(program)[1] == outputs_of(plain)[1]


@pytest.mark.parametrize("inner", [XnnpackPartitioner, [XnnpackPartitioner()], None, tapping()])
def test_wrapping_something_else_is_refused(inner):
    with pytest.raises(ettap.EttapError, match="artitioner"):
        ettap.TappingPartitioner(inner)


@pytest.mark.parametrize(("function", "repeats"), [(torch.exp, 1), (torch.rand_like, 0)])
def test_a_computation_repeats_another_unless_it_is_random(function, repeats):
    model = Function(lambda self, x: function(x) - function(x))
    graph = torch.export.export(model, (torch.ones(2),)).graph
    first, second, difference = (node for node in graph.nodes if node.op == "call_function")

    found = repeated_taps([first, second], dict.fromkeys((first, second, difference), "tag"))

    assert list(found.items()) == [(second.name, first.name)][:repeats]
