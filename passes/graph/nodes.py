"""What a graph node is, and where in the user's model it came from."""

import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import Graph, GraphModule, Node

from ettap import _upstream

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)')
# Frames in these tell a user nothing. ExecuTorch's example models are somebody's own code.
_NOT_THE_USERS = re.compile(
    rf"<eval_with_key|{re.escape(str(Path(torch.__file__).parent))}[/\\]"
    r"|.*-packages[/\\](torch|torchao|executorch[/\\](exir|backends))[/\\]"
)
_MOST_STEPS_TO_A_WEIGHT = 4


def is_call(node: Node) -> bool:
    return node.op == "call_function"


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_delegate_call(node: Node) -> bool:
    return is_call(node) and op_name(node) == "executorch_call_delegate"


def is_control_flow(node: Node) -> bool:
    return op_name(node) in ("cond", "map_impl", "scan", "while_loop")


def writes_in_place(node: Node) -> bool:
    """Whether `node` wraps a custom operator that changes an argument, such as a cache's update."""
    return short_name(node.target).startswith("auto_functionalized")


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def has_several_outputs(node: Node) -> bool:
    return isinstance(node.meta.get("val"), list | tuple)


def short_name(op: Any) -> str:
    """`add` for `aten.add.Tensor`, whatever its dialect."""
    qualified = _upstream.qualified_name(op)
    return qualified.split("::")[-1] if qualified else str(getattr(op, "__name__", op))


def qualified_name(node: Node) -> str:
    """Such as `aten::add`. Empty unless it calls an operator."""
    return (_upstream.qualified_name(node.target) or "") if is_call(node) else ""


def op_name(node: Node) -> str:
    if not is_call(node):
        return node.op
    name = short_name(node.target)
    return short_name(node.args[0]) if name.startswith("auto_functionalized") else name


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def producer(node: Node) -> Node:
    """The operator that computes `node`: itself, or the one that a getitem picks from."""
    return first_input(node) if is_getitem(node) else node


def is_quantize(node: Node) -> bool:
    return op_name(node).startswith("quantize_")


def is_dequantize(node: Node) -> bool:
    return op_name(node).startswith("dequantize_")


def chooses_qparams(node: Node) -> bool:
    return op_name(producer(node)).startswith("choose_qparams")


def is_quantization(node: Node) -> bool:
    """Whether `node` is part of the quantization around a layer, and no layer itself."""
    return is_quantize(node) or is_dequantize(node) or chooses_qparams(node)


def is_dynamic_quantization(node: Node) -> bool:
    """Whether `node` chooses a scale at run time, or uses a scale so chosen."""
    return chooses_qparams(node) or (
        is_quantization(node) and any(map(chooses_qparams, node.all_input_nodes))
    )


def branches_of(node: Node) -> list[torch.nn.Module]:
    """Of a `cond`, a `map` or the like."""
    root: Any = node.graph.owning_module
    return [root.get_submodule(n.target) for n in node.all_input_nodes if n.op == "get_attr"]


def all_graphs(module: torch.nn.Module) -> list[Graph]:
    """The module's own graph, then those of the branches of its control flow."""
    inner = (child for child in module.children() if isinstance(child, GraphModule))
    own = [module.graph] if isinstance(module, GraphModule) else []
    return own + [graph for child in inner for graph in all_graphs(child)]


def all_operators(module: torch.nn.Module) -> list[Node]:
    return [node for graph in all_graphs(module) for node in graph.nodes if is_call(node)]


def constant_nodes(graph: Graph, signature: ExportGraphSignature) -> set[Node]:
    """The weights, and every node that depends on nothing else."""
    mutable = set(signature.buffers_to_mutate.values())
    found = {
        node
        for node, spec in zip(
            graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
        )
        if spec.kind != InputKind.USER_INPUT and spec.target not in mutable
    }
    for node in filter(is_call, graph.nodes):
        if found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def mutates_buffers(program: ExportedProgram) -> bool:
    """Before decomposition, only an operator that writes to a buffer's memory tells."""

    def memory(node: Any) -> Any:
        return (
            node.meta["val"].untyped_storage()
            if isinstance(node, Node) and is_tensor(node)
            else None
        )

    signature, nodes = program.graph_signature, program.graph.nodes
    held = [memory(node) for node in nodes if node.name in signature.inputs_to_buffers]
    written = (memory(n.args[0]) for n in nodes if _upstream.mutates(n.target) and n.args)
    return bool(signature.buffers_to_mutate) or any(a is b for a in written for b in held)


def ancestors(node: Node) -> Iterator[Any]:
    """The `NodeSource` of every node that `node` was made from, in earlier graphs."""
    pending = list(node.meta.get("from_node") or ())
    while pending:
        source = pending.pop()
        yield source
        pending.extend(source.from_node or ())


def source_ops(node: Node) -> set[str]:
    """The operators that `node` was decomposed from: `linear` for an `addmm`."""
    if is_quantization(node):  # It inherits the lineage of the layer that it follows.
        return set()
    parts = (str(source.target).split(".") for source in ancestors(node))
    return {part[1] for part in parts if len(part) == 3}


def _layer_of(node: Node) -> Node:
    """The nearest node that knows its place in the model. Quantizers and passes leave it out."""
    while node.all_input_nodes and (is_quantization(node) or _stack_of(node) is None):
        node = first_input(node)
    return node


def _stack_of(node: Node) -> Any:
    """Export gives a made-up one to the nodes that its own passes add."""
    stack = node.meta.get("nn_module_stack")
    return None if any(key.startswith("_empty_nn_module_stack") for key in stack or ()) else stack


def module_of(node: Node) -> str:
    """The qualified name of the innermost module that `node` belongs to; "" for the root."""
    own, whole = _names(layer := _layer_of(node))
    return whole if own != whole and _is_confirmed(layer, whole, _MOST_STEPS_TO_A_WEIGHT) else own


def _names(node: Node) -> tuple[str, str]:
    """Of its module: as export says, and as it is if export has lost the start of that.

    That happens below a module whose `forward` was replaced.
    """
    own = whole = ""
    for path, _ in (_stack_of(node) or {}).values():
        # Strict export puts this root before the names inside control flow.
        path = str(path).removeprefix("_export_root").lstrip(".")
        # And this below a module whose `forward` was set to another of its methods.
        outer, own = own, path.replace(".forward.__self__", "")
        is_inside = not outer or f"{own}.".startswith(f"{outer}.")
        whole += own[len(outer) :] if is_inside else f".{own}"
    return own, whole


def _is_confirmed(node: Node, whole: str, steps: int) -> bool:
    """A module that was passed in looks the same, so the name of a weight must tell."""
    inputs = node.all_input_nodes
    if any(f"_{whole}_".replace(".", "_").lower() in n.name for n in inputs if not is_call(n)):
        return True
    before = ((n, *_names(n)) for n in map(_layer_of, filter(is_call, inputs)) if steps)
    return any(
        own != theirs
        and theirs.startswith(whole.rpartition(".")[0])
        and _is_confirmed(n, theirs, steps - 1)
        for n, own, theirs in before
    )


def class_of(node: Node) -> str:
    """The class of that module, such as `Softmax`."""
    stack = _stack_of(_layer_of(node)) or {}
    classes = [getattr(kind, "__name__", str(kind)) for _, kind in stack.values()]
    return classes[-1].rpartition(".")[2] if classes else ""


def source_of(node: Node) -> str | None:
    """`file:line` of the innermost frame of the user's code. A plain nn.Sequential has none."""
    frames = _FRAME.findall(_layer_of(node).meta.get("stack_trace") or "")
    own = [f"{file}:{line}" for file, line in frames if not _NOT_THE_USERS.match(file)]
    return own[-1] if own else None


def arguments_of(node: Node) -> dict[str, Any]:
    """The arguments that are given, by name."""
    names = [*_upstream.argument_names(node.target), *map(str, range(len(node.args)))]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
