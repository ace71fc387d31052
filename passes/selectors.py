"""Selectors: which nodes of an edge graph the user means."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch.fx import Node

from ettap import _upstream
from ettap.errors import EttapError
from ettap.passes.graph.nodes import module_of, op_name, producer, short_name, source_ops

Predicate = Callable[[Node], bool]


@dataclass(frozen=True)
class Selection:
    """The nodes that a selector has chosen."""

    nodes: frozenset[Node]
    forced: frozenset[Node] = frozenset()
    """Those of `nodes` to tap where they are, even inside a fused group."""


@dataclass(frozen=True, repr=False)
class Selector:
    """A choice of nodes. Selectors and predicates on a node combine with `|`, `&` and `~`."""

    text: str
    _pick: Callable[[Sequence[Node]], Selection]
    _sign: str = ""
    """The operator that made it."""

    def select(self, candidates: Sequence[Node]) -> Selection:
        """Choose among a graph's operators, given in order. Choosing none is an error."""
        selection = self._pick(candidates)
        if not selection.nodes:
            raise EttapError(f"The selector {self} matches no node of this graph. Widen it.")
        return selection

    def __or__(self, other: "Selector | Predicate") -> "Selector":
        return _combine(self, "|", as_selector(other), frozenset.union)

    def __and__(self, other: "Selector | Predicate") -> "Selector":
        return _combine(self, "&", as_selector(other), frozenset.intersection)

    __ror__ = __or__
    __rand__ = __and__

    def __invert__(self) -> "Selector":
        return Selector(
            f"~{self}", lambda graph: Selection(frozenset(graph) - self._pick(graph).nodes)
        )

    def __repr__(self) -> str:
        return self.text


def as_selector(choice: Selector | Predicate) -> Selector:
    if isinstance(choice, Selector):
        return choice
    if getattr(choice, "__module__", None) == __name__:
        raise EttapError(f"Call the selector: ettap.taps.{choice.__name__}(...).")
    if not callable(choice):
        raise EttapError(
            f"{choice!r} is not a selector. Use ettap.taps.modules(...), ops(...), nodes(...), "
            "node_range(...), everything(), or a function from a node to a bool."
        )
    name = getattr(choice, "__name__", repr(choice))
    return Selector(name, lambda graph: Selection(frozenset(filter(choice, graph))))


def modules(*patterns: str) -> Selector:
    """The nodes inside the modules with these qualified names. `*` and `?` are wildcards."""

    def names(node: Node) -> set[str]:
        path = module_of(node).split(".")
        return {".".join(path[: depth + 1]) for depth in range(len(path))}

    return _by_name("module", patterns, names)


def ops(*operators: Any) -> Selector:
    """The calls of these operators, as they are in the edge graph or were when exported.

    Give `"conv2d"`, `"convolution"`, `"aten.convolution.default"` or the operator itself. The
    overload is ignored.
    """

    def bare(op: Any) -> Any:
        if isinstance(op, str):
            parts = op.replace("::", ".").removeprefix("torch.ops.").split(".")
            return parts[min(1, len(parts) - 1)]
        return short_name(op) if _upstream.qualified_name(op) else op

    return _by_name(
        "op", tuple(map(bare, operators)), lambda node: {op_name(producer(node)), *source_ops(node)}
    )


def nodes(*patterns: str) -> Selector:
    """The nodes with these names in the edge graph. `*` and `?` are wildcards."""
    return _by_name("node", patterns, lambda node: {node.name})


def node_range(first: str | int, last: str | int) -> Selector:
    """The nodes from `first` to `last`, both included: names, or positions among the operators."""

    def position(graph: Sequence[Node], end: str | int) -> int:
        if not isinstance(end, int):
            return min(map(graph.index, nodes(end).select(graph).nodes))
        if not -len(graph) <= end < len(graph):
            raise EttapError(
                f"node_range: no position {end}; the graph has {len(graph)} operators."
            )
        return end % len(graph)

    def pick(graph: Sequence[Node]) -> Selection:
        start, stop = position(graph, first), position(graph, last)
        if start > stop:
            raise EttapError(f"node_range: {first!r} comes after {last!r}. Swap them.")
        return Selection(frozenset(graph[start : stop + 1]))

    return Selector(f"node_range({first!r}, {last!r})", pick)


def everything() -> Selector:
    """Every node, even inside fused groups. `everything() & nodes("x")` forces just one."""
    return Selector("everything()", lambda graph: Selection(frozenset(graph), frozenset(graph)))


def _combine(
    left: Selector,
    sign: str,
    right: Selector,
    merge: Callable[[frozenset[Node], frozenset[Node]], frozenset[Node]],
) -> Selector:
    def pick(graph: Sequence[Node]) -> Selection:
        one, other = left._pick(graph), right._pick(graph)
        chosen = merge(one.nodes, other.nodes)
        return Selection(chosen, chosen & (one.forced | other.forced))

    first = left.text[1:-1] if left._sign == sign else left.text
    return Selector(f"({first} {sign} {right})", pick, sign)


def _by_name(
    kind: str, patterns: tuple[str, ...], names_of: Callable[[Node], Iterable[str]]
) -> Selector:
    text = f"{kind}s({', '.join(map(repr, patterns))})"
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise EttapError(f"{text}: give one or more {kind} names, each as an argument of its own.")

    def pick(graph: Sequence[Node]) -> Selection:
        index: dict[str, list[Node]] = {}
        for node in graph:
            for name in names_of(node):
                index.setdefault(name, []).append(node)
        chosen: set[Node] = set()
        for pattern in patterns:
            matches = (
                [pattern] if pattern in index else [n for n in index if fnmatchcase(n, pattern)]
            )
            if not matches:
                near = difflib.get_close_matches(pattern, filter(None, index), n=5, cutoff=0)
                raise EttapError(
                    f"No {kind} matches {pattern!r} in this graph. "
                    f"The nearest names are: {', '.join(near) or 'none; it has only the root'}."
                )
            chosen.update(node for name in matches for node in index[name])
        return Selection(frozenset(chosen))

    return Selector(text, pick)
