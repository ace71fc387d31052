"""The role of each node in a language model, by its operator, its inputs and its module's name."""

import re

from torch.fx import Node

from ettap.eager.interpreter import Interpreter
from ettap.passes.graph.nodes import module_of, op_name
from ettap.passes.graph.stretches import computes, is_pick, is_product
from ettap.report.blocks import block_of
from ettap.report.types import Role

_NORM = re.compile(r"norm[^.]*$|\bln(_\w+)?$", re.IGNORECASE)
_FEED_FORWARD = re.compile(r"mlp|feed_?forward|ffn|moe|\bfc\d?\b|relu_?dense", re.IGNORECASE)
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_WRITES = ("index_put", "index_copy", "copy", "slice_scatter", "update_cache")
_MASKING = ("add", "where", "masked_fill")


def roles_in(graph: Interpreter) -> dict[Node, Role]:
    """Of each operator. The method's first input is the tokens."""
    caches = {buffer for buffer, _ in graph.mutable.values()}
    cached = {*graph.writes.values(), *graph.outputs[1:]}
    roles: dict[Node, Role] = {graph.inputs[0]: "embedding", **dict.fromkeys(caches, "cache")}
    of_positions: dict[Node, Role] = {}
    for node in graph.operators:
        if sources := [roles[each] for each in node.all_input_nodes if each in roles]:
            has_weights = not graph.constants.isdisjoint(node.all_input_nodes)
            has_others = len(sources) < len(node.all_input_nodes)
            roles[node] = (
                "cache" if node in cached else _role(node, sources, has_weights, has_others)
            )
        else:
            of_positions[node] = _of_positions(node, of_positions)
    return of_positions | roles


def _of_positions(node: Node, known: dict[Node, Role]) -> Role:
    """For a value that does not depend on the tokens."""
    if "embedding" in op_name(node):
        return "embedding"
    sources = node.all_input_nodes
    if any("mask" in each.name or known.get(each) == "mask and softmax" for each in sources):
        return "mask and softmax"
    return next((known[each] for each in sources if each in known), "rotary")


def _role(node: Node, sources: list[Role], has_weights: bool, has_others: bool) -> Role:
    name, module = op_name(node).strip("_"), module_of(node)
    if "norm" in name or _NORM.search(module):
        return "norms"
    if not computes(node) or is_pick(node):
        return sources[0]
    if block_of(module) is None:
        return "embedding" if sources == ["embedding"] and not is_product(node) else "head"
    if _FEED_FORWARD.search(module):
        return "feed-forward"
    if not _ATTENTION.search(module):
        return "residual"
    if is_product(node) or "sdpa" in name or "scaled_dot_product" in name:
        is_weighted = has_weights and len(sources) == 1
        return "attention's projections" if is_weighted else "attention's products"
    if name in _WRITES or "cache" in module or (name == "cat" and has_others):
        return "cache"
    if "softmax" in name or (name in _MASKING and has_others and not has_weights):
        return "mask and softmax"
    is_before_the_scores = sources[0] in ("attention's projections", "norms", "rotary")
    return "rotary" if is_before_the_scores else sources[0]
