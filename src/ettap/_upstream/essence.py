"""The parts of an exported program, without what differs between two exports of one model."""

import re
from typing import Any

import torch
import torch.utils._pytree as pytree
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.pass_base import ExportPass
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.traceback import NodeSource

_GENERATED_FILE = re.compile(r"<eval_with_key>\.\d+")
_OF_THE_LAST_CALL = ("interpreter", "tracer", "fake_tensor_mode", "node_debug_str")
_NAMESPACES = {
    *("aten", "prims", "quantized_decomposed", "torchao", "pt2e_quant", "llama", "dim_order_ops"),
    *("executorch_prim", "EDGE_DO_NOT_DECOMP", "et_vk", "coreml", "export"),
}


def essence(value: Any) -> Any:
    """All of `value` that a lowering can depend on; None if it is no such part."""
    if isinstance(value, ExportedProgram):
        return {name: part for name, part in vars(value).items() if name != "_example_inputs"}
    if isinstance(value, ExportPass):
        return {name: part for name, part in vars(value).items() if name not in _OF_THE_LAST_CALL}
    if isinstance(value, Graph):
        return [_node(node) for node in value.nodes], value._codegen
    if isinstance(value, NodeSource):
        return value.name, value.target, value.pass_name, value.action, value.from_node
    if isinstance(value, FakeTensor):
        layout = value.shape, value.stride(), value.storage_offset(), value.dtype, value.device
        return *layout, value.requires_grad, value.constant, value.fake_mode.shape_env
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return str(value.node.expr), value.node.hint, value.node.shape_env
    if isinstance(value, ShapeEnv):
        asserts = (each.expr for some in value.deferred_runtime_asserts.values() for each in some)
        facts = *value.var_to_range.items(), *value.replacements.items(), *asserts
        return sorted(map(str, (*facts, *(guard.expr for guard in value.guards))))
    if isinstance(value, pytree.TreeSpec):
        return value.type, value.context, value.children()
    return None


def is_users_operator(value: Any) -> bool:
    """What it does is registered with torch, and cannot be read from there."""
    is_operator = isinstance(value, torch._ops.OpOverload | EdgeOpOverload)
    return is_operator and value._schema.name.partition("::")[0] not in _NAMESPACES


def _node(node: Node) -> Any:
    arguments = torch.fx.map_arg((node.args, node.kwargs), lambda other: f"%{other.name}")
    meta = {key: value for key, value in node.meta.items() if key != "seq_nr"}
    meta["stack_trace"] = _GENERATED_FILE.sub("", meta.get("stack_trace") or "")
    return node.op, node.name, node.target, arguments, [n.name for n in node.all_input_nodes], meta
