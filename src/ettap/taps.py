"""Selectors for `taps=`. They combine with `|`, `&` and `~`, and with any predicate on a node."""

from ettap.passes.selectors import Selector, everything, modules, node_range, nodes, ops

__all__ = ["Selector", "everything", "modules", "node_range", "nodes", "ops"]
