"""Faults planted inside a delegate, where ettap cannot see them.

The backend's `preprocess` is handed a changed copy of its graph. The program's own graph, its
weights and the delegate's `original_module` stay right. A norm that is left to a portable kernel
gets its wrong weights only while the program is emitted. The kinds from "softmax" on are for
XNNPACK.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from executorch.backends.transforms.utils import create_constant_placeholder
from executorch.backends.xnnpack.utils.quant_utils import IS_IMPLICIT_Q_DQ_TAG as _IMPLICIT
from executorch.backends.xnnpack.utils.quant_utils import is_dynamic_qdq
from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.dialects._ops import ops
from executorch.exir.program import _program
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from ettap.backends import backend_named
from ettap.passes.graph.nodes import is_dequantize, is_quantize, op_name

aten = ops.edge.aten
_QUANTIZE = ops.edge.quantized_decomposed.quantize_per_tensor.default

# The positions of the weight and the bias.
_WEIGHTED = {
    aten.convolution.default: (1, 2),
    aten.conv1d.default: (1, 2),
    aten.conv2d.default: (1, 2),
    aten.linear.default: (1, 2),
    aten.addmm.default: (2, 0),
}
_SWAPS = {
    aten.add.Tensor: aten.sub.Tensor,
    aten.gelu.default: aten.hardswish.default,
    aten.sigmoid.default: aten.tanh.default,
}
# The position of the gain; the bias follows it.
_NORMS = {"native_layer_norm": 2, "native_group_norm": 1, "native_batch_norm_legit_no_training": 1}


@dataclass
class Fault:
    """One wrong thing in the module `module`. `size` is relative: 0.01 is an error of 1%."""

    module: str
    kind: str = "weight"
    size: float = 0.01
    planted: int = 0
    seed: int | None = None
    """Draws the channel of a fault in one channel. Without it, that is the strongest."""
    unit: float = 1.0
    """What the size of a bias, a bound or a pad value is relative to: see `unit_of`."""

    def plant(self, program: ExportedProgram) -> None:
        for node in program.graph.nodes:
            if self.module in (module_of(node), _joined(node)) and applies(self.kind, node):
                KINDS[self.kind](program, node, self)
                program.graph_module.recompile()
                self.planted += 1
                return


@contextmanager
def planted(*faults: Fault, backend: str = "xnnpack", surely: bool = True) -> Iterator[None]:
    """Every lowering inside this block has the faults. If `surely`, planting none is an error."""

    def spoil(programs: list[ExportedProgram], kinds: Container[str]) -> None:
        for fault in (fault for fault in faults if fault.kind in kinds):
            before = fault.planted
            for program in programs:
                if fault.planted == before:
                    fault.plant(program)

    with _intercepted(backend, spoil):
        yield
    is_planted = all(fault.planted for fault in faults)
    assert is_planted or not surely, f"No delegate had a place for {faults}"


def places(lower: Callable[[], Any], backend: str = "xnnpack") -> dict[str, list[str]]:
    """For each kind, the modules that have a place for it in the program that `lower` emits."""
    found = defaultdict(set)

    def look(programs: list[ExportedProgram], kinds: Iterable[str]) -> None:
        for node in (node for program in programs for node in program.graph.nodes):
            for kind in kinds:
                if (module := module_of(node)) and applies(kind, node):
                    found[kind].add(module)

    with _intercepted(backend, look):
        lower()
    return {kind: sorted(found[kind]) for kind in sorted(found)}


@torch.no_grad()
def unit_of(kind: str, module: str, model: nn.Module, inputs: tuple[Any, ...]) -> float:
    """The bias, bound or pad value that moves the outputs it reaches by their layer's RMS."""
    if kind not in ("bias", "constant", "padding"):
        return 1.0
    layer, seen = model.get_submodule(module), []
    with layer.register_forward_hook(lambda _, args, out: seen.append((args[0], out.clone()))):
        model(*inputs)
    given, output = seen[0]
    if kind != "padding":
        return _rms(output)
    border = nn.functional.pad(torch.zeros_like(given), _both_sides(layer.padding), value=1.0)
    convolve = getattr(nn.functional, f"conv{len(layer.padding)}d")
    response = convolve(border, layer.weight, None, layer.stride, 0, layer.dilation, layer.groups)
    return _rms(output) / _rms(response[response != 0])


@contextmanager
def _intercepted(backend: str, visit: Callable[..., None]) -> Iterator[None]:
    """`visit` gets the programs about to be compiled or emitted, and the kinds for them."""
    details = backend_details(backend)
    preprocess, emit = details.preprocess_multimethod, _program.emit_program

    def before_preprocess(programs: dict[str, list[ExportedProgram]], specs: Any) -> Any:
        for partitions in programs.values():
            visit(partitions, KINDS)
        return preprocess(programs, specs)

    def before_emit(programs: dict[str, ExportedProgram], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:  # These are no copies, so their weights are put back.
            for program in programs.values():
                stack.enter_context(mock.patch.dict(program.state_dict))
                stack.enter_context(mock.patch.dict(program.constants))
            visit(list(programs.values()), ["norm"])
            return emit(programs, *args, **kwargs)

    with (
        mock.patch.object(details, "preprocess_multimethod", before_preprocess),
        mock.patch.object(_program, "emit_program", before_emit),
    ):
        yield


def backend_details(name: str) -> Any:
    backend = backend_named(name)
    backend.set_up()
    backend.partitioner(False)  # Imports the class.
    return next(c for c in BackendDetails.__subclasses__() if c.__name__ == backend.backend_id)


def module_of(node: Node) -> str | None:
    stack = node.meta.get("nn_module_stack")
    if not stack or node.op != "call_function":
        return None
    return (
        str(list(stack.values())[-1][0])
        .removeprefix("_export_root.")
        .replace(".forward.__self__", "")
    )


def _joined(node: Node) -> str:
    """Below a module whose `forward` was replaced, export's names are relative to it."""
    return ".".join(str(path) for path, _ in [*node.meta.get("nn_module_stack", {}).values()][-2:])


def applies(kind: str, node: Node) -> bool:
    if kind == "operator":
        return node.target in _SWAPS
    if kind == "constant":
        return node.target in (aten.hardtanh.default, aten.relu.default)
    if kind == "softmax":
        return node.target == aten._softmax.default
    if kind == "norm":
        return op_name(node).lstrip("_") in _NORMS or _is_gain_of_rms_norm(node)
    if kind == "pooling":
        is_pool = node.target in (aten.avg_pool2d.default, aten.mean.dim)
        return is_pool and node.meta["val"].dim() == 4
    if kind == "padding":
        is_padded = node.target == aten.convolution.default and any(node.args[4])
        return is_padded and not node.args[6] and not is_dynamic_qdq(node.args[0])
    if kind == "layout" and node.target == aten.permute_copy.default:
        return node.meta["val"].dim() == 4 and _IMPLICIT not in node.args[0].meta
    if kind == "scale":
        return applies("weight", node) and any(map(is_dynamic_qdq, node.all_input_nodes))
    return node.target in _WEIGHTED and _operand(node, is_bias=kind == "bias") is not None


def _is_gain_of_rms_norm(node: Node) -> bool:
    layer = str(list(node.meta["nn_module_stack"].values())[-1][1])
    is_product = node.target == aten.mul.Tensor and "Norm" in layer
    return is_product and any(n.meta["val"].dim() == 1 for n in node.all_input_nodes)


def _operand(node: Node, *, is_bias: bool = False) -> Any:
    operand: Any = [*node.args, None][_WEIGHTED[node.target][is_bias]]
    is_transposed = operand is not None and operand.target == aten.permute_copy.default
    return operand.args[0] if is_transposed else operand


def _stored(program: ExportedProgram, node: Node) -> torch.Tensor:
    target = next(s.target for s in program.graph_signature.input_specs if s.arg.name == node.name)
    return {**program.constants, **program.state_dict}[target].float()


def _change(program: ExportedProgram, node: Any, change: Callable[[Any], torch.Tensor]) -> None:
    """Replace the tensor behind a placeholder; of a quantized weight, its scales."""
    folded = rounding = None
    if node.op != "placeholder":
        rounding = next(filter(is_quantize, node.all_input_nodes), None)
        # QNN reads the scales from `meta`, so there the integers are changed instead.
        folded = node.all_input_nodes[0].meta.get("quant_attrs")
        if not folded and node.all_input_nodes[0].meta["val"].dtype == torch.int32:
            # Arm takes a bias's scales from the layer's input and weight, and ignores these.
            scales, bounds = node.args[1], torch.iinfo(torch.int32)
            scales = _stored(program, scales) if isinstance(scales, Node) else scales
            folded = {"scales": scales, "quant_min": bounds.min, "quant_max": bounds.max}
        node = node.all_input_nodes[0 if folded else 1]
    target = next(s.target for s in program.graph_signature.input_specs if s.arg.name == node.name)
    store = program.state_dict if target in program.state_dict else program.constants
    old = store[target]
    if folded:
        scales = torch.as_tensor(folded.get("scales", folded.get("scale")))
        scales = scales.reshape(-1, *[1] * (old.dim() - 1))
        new = (
            (change(old * scales) / scales).round().clamp(folded["quant_min"], folded["quant_max"])
        )
    else:
        new = change(old.detach().float())
    new = new.to(old.dtype)
    if rounding:  # Or the backend would only round the same weight to the other scales.
        gains = new / old
        _change(
            program,
            rounding.args[0],
            lambda weight: (weight.movedim(0, -1) * gains).movedim(-1, 0).contiguous(),
        )
    store[target] = torch.nn.Parameter(new, False) if isinstance(old, torch.nn.Parameter) else new


def _before(node: Node, target: Any, *args: Any) -> Node:
    """A new operator in front of `node`. XNNPACK's first pass traces it, and so finds its shape."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args)
    new.meta["val"] = node.meta["val"]
    return new


def _copy(node: Node, before: Node) -> Node:
    with node.graph.inserting_before(before):
        return node.graph.node_copy(node)


def _factor(program: ExportedProgram, node: Node, value: float | torch.Tensor) -> Node:
    like, name = node.meta["val"], f"factor_{len(program.graph.nodes)}"
    data = torch.as_tensor(value, dtype=like.dtype).reshape(*[1] * (like.dim() - 1), -1)
    with program.graph.inserting_before(next(iter(program.graph.nodes))):
        return create_constant_placeholder(program, program.graph, name, InputKind.PARAMETER, data)


def _scale_output(program: ExportedProgram, node: Node, value: float | torch.Tensor) -> None:
    """An integer kernel, whose neighbours are implicit, becomes a float one between their grids."""
    for given in [n for n in node.all_input_nodes if _IMPLICIT in n.meta]:
        node.replace_input_with(given, explicit := _copy(given, node))
        for neighbour in (explicit, *node.users):
            neighbour.meta.pop(_IMPLICIT, None)
        if not given.users:
            program.graph.erase_node(given)
    # The node itself stays the last, since the delegate's signature may name it.
    operands = (_copy(node, node), _factor(program, node, value))
    node.target, node.args, node.kwargs = aten.mul.Tensor, operands, {}


def _both_sides(padding: Sequence[int]) -> list[int]:
    return [width for width in reversed(padding) for _ in range(2)]


def _rms(values: torch.Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def _in_one_channel(fault: Fault) -> Callable[[torch.Tensor], torch.Tensor]:
    channel = None  # A norm's bias gets that of its gain.

    def change(weight: torch.Tensor) -> torch.Tensor:
        nonlocal channel
        if fault.seed is not None:
            channel = torch.tensor(random.Random(fault.seed).randrange(len(weight)))
        elif channel is None:
            channel = weight.reshape(len(weight), -1).abs().sum(1).argmax()
        return weight.index_put((channel,), weight[channel] * (1 + fault.size))

    return change


def _weight(program: ExportedProgram, node: Node, fault: Fault) -> None:
    _change(program, _operand(node), lambda weight: weight * (1 + fault.size))


def _channel(program: ExportedProgram, node: Node, fault: Fault) -> None:
    _change(program, _operand(node), _in_one_channel(fault))


def _bias(program: ExportedProgram, node: Node, fault: Fault) -> None:
    _change(program, _operand(node, is_bias=True), lambda bias: bias + fault.size * fault.unit)


def _operator(program: ExportedProgram, node: Node, fault: Fault) -> None:
    node.target, node.kwargs = _SWAPS[node.target], {}


def _constant(program: ExportedProgram, node: Node, fault: Fault) -> None:
    """The activation's lower bound is `size` in place of 0."""
    upper = node.args[2] if len(node.args) > 2 else 60000.0
    node.target, node.args = aten.hardtanh.default, (node.args[0], fault.size * fault.unit, upper)


def _softmax(program: ExportedProgram, node: Node, fault: Fault) -> None:
    """Its temperature is too low."""
    factor = _factor(program, node, 1 + fault.size)
    node.update_arg(0, _before(node, aten.mul.Tensor, node.args[0], factor))


def _norm(program: ExportedProgram, node: Node, fault: Fault) -> None:
    """One channel's gain is too high."""
    change, position = _in_one_channel(fault), _NORMS.get(op_name(node).lstrip("_"))
    if position is None:  # The delegate gets this gain as an input, and holds no copy of it.
        _scale_output(program, node, change(torch.ones(node.meta["val"].shape[-1])))
        return
    for operand in filter(None, node.args[position : position + 2]):
        _change(program, operand, change)


def _pooling(program: ExportedProgram, node: Node, fault: Fault) -> None:
    """Its divisor is too small."""
    _scale_output(program, node, 1 + fault.size)


def _layout(program: ExportedProgram, node: Node, fault: Fault) -> None:
    """A share of the input is read in the wrong order: not permuted, or backwards by a product."""

    def mixed(weight: torch.Tensor) -> torch.Tensor:
        wrong = weight.flatten(1).flip(1).view_as(weight) - weight
        return weight + wrong * (fault.size * weight.norm() / wrong.norm())

    if node.target in _WEIGHTED:
        if is_dequantize(weight := _operand(node)):
            _change(program, weight.args[0], lambda ints: mixed(ints).round().clamp(-127, 127))
        else:
            _change(program, weight, mixed)
        return
    right = _copy(node, node)
    wrong = _before(node, aten.view_copy.default, node.args[0], list(node.meta["val"].shape))
    share = _factor(program, node, fault.size / math.sqrt(2))  # Unrelated values differ by that.
    error = _before(node, aten.mul.Tensor, _before(node, aten.sub.Tensor, wrong, right), share)
    node.target, node.args = aten.add.Tensor, (right, error)


def _padding(program: ExportedProgram, node: Node, fault: Fault) -> None:
    """A convolution pads with `size` in place of 0."""
    given, widths = node.args[0], _both_sides(node.args[4])
    padded = _before(node, aten.constant_pad_nd.default, given, widths, fault.size * fault.unit)
    if _IMPLICIT in given.meta:
        for step in (_QUANTIZE, given.target):
            padded = _before(node, step, padded, *given.args[1:])
            padded.meta[_IMPLICIT] = True
    node.update_arg(0, padded)
    node.update_arg(4, [0] * len(node.args[4]))


KINDS = {
    "weight": _weight,
    "channel": _channel,
    "bias": _bias,
    "operator": _operator,
    "constant": _constant,
    "softmax": _softmax,
    "norm": _norm,
    "pooling": _pooling,
    "layout": _layout,
    "padding": _padding,
    "scale": _channel,  # Where the input is quantized dynamically.
}
