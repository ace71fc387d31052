"""The arithmetic that a run is held to: the backend's own word, the user's, or a measurement."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ettap.backends import Arithmetic, backend_for
from ettap.eager.forced import ForcedCall
from ettap.eager.metrics import compare, same_bits
from ettap.measure.layers import InstructionMap
from ettap.noise.constants import FP32_DB, SIMULATED_SLACK
from ettap.noise.operators import is_exact
from ettap.noise.rounding import Rounding
from ettap.passes.graph.nodes import is_quantization
from ettap.passes.graph.stretches import is_layer, is_product
from ettap.targets.target import Target
from ettap.targets.trace import Trace

_SIMULATED: dict[str, Any] = {
    "wide_products": True,
    "narrow_sums": (),
    "approximation": 0.0,
    "requantize_slack": SIMULATED_SLACK,
}


def on_target(
    arithmetic: Arithmetic, backend_id: str, target: Target | Trace, precision: str | None
) -> Arithmetic:
    """If it stays unknown it is the coarsest, so that no layer is blamed for its float type."""
    simulated = backend_id in target.simulated
    if simulated and backend_for(backend_id).simulator_rounds_once:
        arithmetic = replace(arithmetic, **_SIMULATED)
    if arithmetic.varies_by_processor:  # Older records say what the machine that lowered does.
        narrow, flushes = (not (simulated or backend_id in ids) for ids in target.half_precision)
        arithmetic = replace(
            arithmetic, wide_products=True, varies_by_processor=narrow, flushes=flushes
        )
    if precision:
        dtype = None if precision == "float32" else precision
        return replace(arithmetic, dtype=dtype, is_known=True)
    return arithmetic if arithmetic.is_known else replace(arithmetic, dtype="bfloat16")


def rounding_of(
    authors: InstructionMap, calls: Sequence[ForcedCall], trace: Trace, precision: str | None
) -> tuple[Rounding, tuple[str, ...]]:
    """Also returns the backends whose float type is still unknown."""
    items = set(authors.instructions.values())
    measured = {
        name: precision or _measured(calls[0], authors, name)
        for name in {item.name for item in items if not item.arithmetic.is_known}
    }
    chosen = {
        item.id: on_target(item.arithmetic, item.name, trace, measured.get(item.name, precision))
        for item in items
        if item.kind == "delegate"
    }
    each = {
        node: chosen.get(item.id, item.arithmetic) for node, item in authors.instructions.items()
    }
    for buffer, update in authors.graph.mutable.values():
        for node in (update, *buffer.users):
            if node in each and authors.holds(buffer) and each[node].state_dtype:
                each[node] = replace(each[node], dtype=each[node].state_dtype)
    unknown = sorted(name for name, dtype in measured.items() if dtype is None)
    return Rounding(each, authors.graph.constants), tuple(unknown)


def _measured(call: ForcedCall, authors: InstructionMap, backend: str) -> str | None:
    """No 16-bit arithmetic reaches fp32's accuracy; and its results may still be 16-bit numbers."""
    stretches = {
        node: call.stretch(node)
        for node in call.observed
        if authors.runtime_of(node) == backend and node.meta["val"].dtype == torch.float32
    }

    def rounds(nodes: list[Node]) -> bool:
        own = [node for node in nodes if node not in authors.ignored]
        return not any(map(is_quantization, own)) and any(
            is_layer(n) and not is_exact(n) for n in own
        )

    ends = [end for end, nodes in stretches.items() if rounds(nodes)]
    ends = [end for end in ends if any(map(is_product, stretches[end]))] or ends
    sqnrs = [compare(reference=call.local(n), actual=call.observed[n]).sqnr for n in ends]
    if 2 * sum(sqnr >= FP32_DB for sqnr in sqnrs) >= len(sqnrs):
        return "float32"
    for name in ("bfloat16", "float16"):
        values = (call.observed[node] for node in ends)
        if all(same_bits([x.to(getattr(torch, name)).float()], [x]) for x in values):
            return name
    return None
