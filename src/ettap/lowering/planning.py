"""Memory planners: whether one shares buffers among methods, and one that reuses nothing."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass

_KEPT = ("alloc_graph_input", "alloc_graph_output", "alloc_mutable_buffers", "alignment")


def asks_to_share(config: ExecutorchBackendConfig | None) -> bool:
    planner = config and config.memory_planning_pass
    planners = planner.values() if isinstance(planner, dict) else [planner]
    return any(getattr(each, "share_mutable_buffers", False) for each in planners)


def without_reuse(config: ExecutorchBackendConfig | None) -> ExecutorchBackendConfig:
    config = config or ExecutorchBackendConfig()

    def planner(own: Any) -> MemoryPlanningPass:
        kept = {name: getattr(own, name) for name in _KEPT if hasattr(own, name)}
        return MemoryPlanningPass(_OneAfterAnother(), **kept)

    own = config.memory_planning_pass
    new = {name: planner(own[name]) for name in own} if isinstance(own, dict) else planner(own)
    return replace(config, memory_planning_pass=new)


class _OneAfterAnother:
    """A planner that puts each value behind the last.

    Upstream's `naive` starts each branch of control flow at the same address.
    """

    def __init__(self) -> None:
        self._end = 0

    def __call__(
        self, alignment: int, specs: Iterable[Any], module: Any, signature: Any, padding: int = 0
    ) -> list[int]:
        def place(spec: Any) -> int:
            if spec not in placed:
                spec.realign(alignment)
                if (base := getattr(spec, "storage_base", None)) is not None:
                    placed[spec] = place(base) + spec.storage_base_offset
                else:
                    placed[spec] = self._end
                    self._end += max(spec.allocated_memory, alignment)
            return placed[spec]

        placed: dict[Any, int] = {}
        for spec in specs:
            spec.mem_id, spec.mem_obj_id, spec.mem_offset = 1, None, place(spec)
        return [0, self._end + padding]
