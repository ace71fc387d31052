"""Where a backend's fused groups end, and so where a tap disturbs nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ettap.passes.graph.nodes import (
    ancestors,
    first_input,
    has_several_outputs,
    is_dequantize,
    is_dynamic_quantization,
    is_getitem,
    is_quantization,
    is_quantize,
    is_tensor,
    op_name,
    producer,
    source_ops,
)

_COPIES = frozenset(
    {"alias_copy", "clone", "_clone_dim_order", "detach_copy", "expand_copy", "view_copy"}
    | {"_to_copy", "_to_dim_order_copy"}
)


@dataclass(frozen=True)
class Fusion:
    """One of `producers` is fused with one of `consumers`, if that is its only user."""

    producers: Set[str]
    consumers: Set[str]
    with_constant: bool = False
    """Only if the consumer's other operands are weights, as when a bias is added."""


@dataclass(frozen=True)
class FusionRules:
    """What a backend fuses, by operator name. Dequantize, operator, quantize is always a group."""

    pairs: tuple[Fusion, ...]
    rebuilt: Set[str] = frozenset()
    """Exported operators that the backend puts together again from their decomposition."""
    passed_over: Set[str] = frozenset()
    """Operators whose result must never be a tap; the next operator is tapped in their place."""
    absorbing: Set[str] = frozenset()
    """Operators that, once quantized, reach into their operands: those must never be taps."""
    quantized_tap: Literal["quantize", "dequantize"] = "dequantize"
    """Which of the two nodes that hold a quantized value can be a delegate's output."""
    is_inner: Callable[[Node], bool] = lambda node: False
    """Whether a value lies inside a larger pattern that the backend rewrites as a whole."""
    barred: Callable[[Graph, Sequence[Any]], Set[Node]] = lambda graph, compile_specs: frozenset()
    """The values at which a tap makes the backend compute wrongly. Not even a forced one is put
    there."""
    copy: Literal["alias_copy", "view_copy"] = "alias_copy"
    """An operator that the backend compiles, with which a tap can copy a value."""
    needs_readers: Callable[[Graph], bool] = lambda graph: False
    """Whether a pass of `to_executorch` will take a delegate to have only outputs that are read."""
    merges_outputs: bool = False
    """Whether taps of equal values become one output, which the runtime then binds wrongly."""

    def rebuilds(self, node: Node, other: Node) -> bool:
        """Whether the two are parts of one operator that the backend puts together again."""
        if is_quantization(other) or is_getitem(other) or not source_ops(node) & self.rebuilt:
            return False
        origins = {(source.graph_id, source.name) for source in ancestors(node)}
        return any((source.graph_id, source.name) in origins for source in ancestors(other))


def is_no_op(node: Node) -> bool:
    """Whether `node` copies its input unchanged. Backends drop those, so both are one value."""
    if op_name(node) not in _COPIES or not is_tensor(first_input(node)):
        return False
    before, after = first_input(node).meta["val"], node.meta["val"]
    return (
        before.dtype == after.dtype
        and before.dim() == after.dim()
        and statically_known_true(sym_eq(tuple(before.shape), tuple(after.shape)))
        and (before.is_contiguous() == after.is_contiguous())
    )


def same_dequantizations(node: Node) -> list[Node]:
    """The nodes that dequantize the same tensor in the same way as `node`, itself among them."""
    return [
        user
        for user in first_input(node).users
        if (user.target, user.args, user.kwargs) == (node.target, node.args, node.kwargs)
    ]


@dataclass(frozen=True)
class Groups:
    """The fused groups of a partitioned graph."""

    rules: FusionRules
    partition_of: Mapping[Node, str]
    constants: Set[Node]
    barred: Set[Node] = frozenset()
    """What `rules.barred` gives for this graph."""

    def places(self, node: Node, *, force: bool = False) -> list[Node]:
        """The nodes to tap in order to see `node`, which is in a partition.

        That is the node itself, or the end of its group. The list is empty on a weight's path,
        and for a mere copy of one of the partition's inputs.
        """
        if node in self.constants:
            return []
        if has_several_outputs(node):
            return self._places_of(self._inside(node, node.users), force=force)
        if not is_tensor(node):
            return []
        if self.leaves_partition(node):
            return [node]
        if is_no_op(node):
            return self._places_of(self._inside(node, [first_input(node)]), force=force)
        if original := self._requantized(node):
            return self._places_of(self._inside(node, [original]), force=force)
        copies = self._copies(node)
        # Tapping the original too would make one value two outputs, which backends refuse.
        if outputs := [copy for copy in copies if self.leaves_partition(copy)]:
            return outputs[:1]
        users = [user for copy in (node, *copies) for user in copy.users if user not in copies]
        if self.bars(node):
            return self._places_of(users, force=force)
        stand_ins = None if force else self._stand_ins(node, users)
        return [node] if stand_ins is None else self._places_of(stand_ins, force=False)

    def bars(self, node: Node) -> bool:
        """Whether not even a forced tap may be there."""
        return node in self.barred or op_name(node) in self.rules.passed_over

    def leaves_partition(self, node: Node) -> bool:
        return len(self._inside(node, node.users)) < len(node.users)

    def _places_of(self, nodes: Iterable[Node], *, force: bool) -> list[Node]:
        return list(dict.fromkeys(end for node in nodes for end in self.places(node, force=force)))

    def _inside(self, node: Node, others: Iterable[Node]) -> list[Node]:
        return [
            other for other in others if self.partition_of.get(other) == self.partition_of[node]
        ]

    def _copies(self, node: Node) -> list[Node]:
        direct = [user for user in self._inside(node, node.users) if is_no_op(user)]
        for held in filter(is_dequantize, self._inside(node, node.users)):
            readers = (user for copy in self._copies(held) for user in copy.users)
            direct += (user for user in self._inside(node, readers) if self._requantized(user))
        return direct + [copy for user in direct for copy in self._copies(user)]

    def _requantized(self, node: Node) -> Node | None:
        """The integers that `node` only makes again. A backend drops the pair around a copy."""
        if self.rules.quantized_tap != "quantize" or not is_quantize(node):
            return None
        source = first_input(node)
        while is_no_op(source):
            source = first_input(source)
        is_copy = source is not first_input(node) and is_dequantize(source)
        return first_input(source) if is_copy and source.args[1:] == node.args[1:] else None

    def _stand_ins(self, node: Node, users: list[Node]) -> list[Node] | None:
        """The nodes to look at in place of `node`, or None if a group ends at `node`."""
        if is_dynamic_quantization(node):
            return users
        twins = same_dequantizations(node) if is_dequantize(node) else []
        readers = self._inside(node, [*users, *(user for twin in twins for user in twin.users)])
        if any(map(self._absorbs, readers)):
            return readers
        if is_dequantize(node):
            if self.rules.quantized_tap == "dequantize":
                # Quantizers give each reader a dequantize node of its own; one of them will do.
                twins = self._inside(node, twins)
                chosen = next(filter(self.leaves_partition, twins), twins[0])
                return None if chosen is node else [chosen]
            return self._inside(node, [first_input(node)])
        if is_quantize(node):
            twins = [user for user in users if is_dequantize(user)]
            if self.rules.quantized_tap == "dequantize":
                return twins
            if self.rules.is_inner(node) and not any(map(self.leaves_partition, twins)):
                return [reader for twin in twins for reader in twin.users]
            return [twin for twin in twins if self.leaves_partition(twin)][:1] or None
        if users and all(is_quantize(u) and not is_dynamic_quantization(u) for u in users):
            return users
        if self.rules.is_inner(node):
            return users
        if parts := [user for user in users if self.rules.rebuilds(node, user)]:
            return parts
        # A decomposed activation, such as silu, reads its input more than once.
        if users and all(self.rules.rebuilds(users[0], other) for other in users[1:]):
            before, after = self._names(producer(node)), self._names(users[0])
            is_unary = sum(n not in self.constants for n in users[0].all_input_nodes) == 1
            for pair in self.rules.pairs:
                matches = before & pair.producers and after & pair.consumers
                if matches and (is_unary or not pair.with_constant):
                    return users
        return None

    def _absorbs(self, node: Node) -> bool:
        return op_name(node) in self.rules.absorbing and any(
            map(is_dequantize, node.all_input_nodes)
        )

    def _names(self, node: Node) -> set[str]:
        """What the backend takes `node` for: the view that ends a linear layer is "linear"."""
        return source_ops(node).intersection(self.rules.rebuilt) or {op_name(node)}
