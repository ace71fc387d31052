"""Lowering through any backend's own flow, and what must hold for every one."""

from dataclasses import replace

import pytest
import torch

import ettap
from ettap.backends import backend_named
from ettap.errors import NoRuntimeError
from ettap.etrecord.describe import describe
from ettap.lowering.lowering import Lowering
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of
from ettap.passes.graph.nodes import op_name
from ettap.passes.graph.stretches import Role, computes, role_of, stretch_of
from ettap.targets.host import require_runtime
from tests.support.lowering import compute_operators, delegates, same_bits

# Words in the payloads' names for the operators that may write an edge operator's result.
POINTWISE = ("eltwise", "subgraph", "fakequantize", "elementwise")
PRODUCT = ("linear", "fullyconnected", "matmul", "matrixmultiply", "mm", "subgraph")
WRITERS = {
    "conv": ("conv",),
    "pool": ("pool", "mean", "reduce"),
    "mean": ("mean", "reduce", "pool"),
    "layer_norm": ("norm", "mvn"),
    "batch_norm": ("norm",),
    "softmax": ("softmax",),
    "linear": PRODUCT,
    "mm": PRODUCT,
    "matmul": PRODUCT,
    "relu": ("relu", "clamp", *POINTWISE),
    "hardtanh": ("hardtanh", "relu", "clip", "clamp", *POINTWISE),
    "gelu": ("gelu", *POINTWISE),
    "add": ("add", *POINTWISE),
    "mul": ("mul", *POINTWISE),
}
MOVES = ("reshape", "view", "permute", "transpose", "squeeze")


def available(name):
    backend = backend_named(name)
    try:
        backend.set_up()
    except ettap.EttapError as error:
        pytest.skip(str(error))
    return backend


def has_vnni():
    return any(has for name, has in torch.cpu.get_capabilities().items() if "vnni" in name)


def runs_here(backend):
    try:
        require_runtime(backend)
    except NoRuntimeError:
        return False
    return True


def lower_twice(backend, model, inputs, recipe=None):
    """Without taps and with."""
    with torch.no_grad():
        subject = exported_model(model, inputs)
        exported = (
            quantized(subject, scheme_of(subject, recipe, backend)) if recipe else subject
        ).exported
    inner = backend.partitioner(bool(recipe)), backend.partitioner(bool(recipe))
    return [
        Lowering(backend, [partitioner]).program({"forward": exported})
        for partitioner in (inner[0], ettap.TappingPartitioner(inner[1]))
    ]


def assert_tapped_truthfully(backend, plain, tapped, inputs):
    def partitions(program):
        graphs = [module.original_module.graph for module in delegates(program)]
        return [
            sorted(op_name(node) for node in graph.nodes if node.op == "call_function")
            for graph in graphs
        ]

    assert partitions(tapped) == partitions(plain)
    assert compute_operators(tapped) == compute_operators(plain)

    described = describe(tapped, "forward")
    nodes = {node.name: node for node in described.reference.graph.nodes}
    observed = {nodes[name] for _, _, name in described.manifest.observed()}
    calls = [item for item in described.manifest.instructions if item.kind == "delegate"]
    assert sum(len(call.outputs) for call in calls) > len(calls)
    for call, module in zip(calls, delegates(tapped), strict=True):
        payload = backend.read_payload(module)
        assert len(set(payload.outputs)) == len(payload.outputs) == len(call.outputs)
        for output, value in zip(call.outputs, payload.outputs, strict=True):
            assert_written_by_its_stretch(payload, value, stretch_of(nodes[output.node], observed))
    if runs_here(backend):
        assert same_bits(ettap.run(tapped, inputs), ettap.run(plain, inputs))


def assert_written_by_its_stretch(payload, value, stretch):
    ops = [op_name(node) for node in stretch if computes(node)]
    if not ops:  # It is only moved or requantized, so the writer is that of the tap before it.
        return
    words = [word for op in ops for key in WRITERS if key in op for word in WRITERS[key]]
    if any(role_of(node) == Role.MOVE for node in stretch):
        words += MOVES
    # A backend may keep a value in int8 for longer than the graph does, and convert it last.
    if any("quantize" in op_name(n) for node in stretch for n in (node, *node.all_input_nodes)):
        conversions = {"quantize", "convert", *POINTWISE} - set(words)
        steps = [
            replace(step, moves=step.moves or any(w in step.name.lower() for w in conversions))
            for step in payload.steps
        ]
        payload = replace(payload, steps=steps)
    writer = payload.writer(value)
    assert any(word in str(writer).lower() for word in words), (writer, ops)
