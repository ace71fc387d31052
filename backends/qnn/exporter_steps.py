"""What Qualcomm's exporters of language models add to a lowering, for the checks to do likewise."""

from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch.fx import Node

from ettap.passes.graph.nodes import op_name

SHARD_BORDER = "llama.fallback.default"


def integer_interface() -> list[Any]:
    """The pass that leaves masks, caches, outputs and shards' borders as 16-bit integers."""
    from executorch.backends.qualcomm._passes import TagQuantIO

    def dtype_of(node: Node) -> torch.dtype | None:
        ends = {op_name(each) for each in (node, *node.users)}
        is_input = node.op == "placeholder" and node.name in ("mask", "keys", "values")
        is_16_bit = node.meta.get("quant_attrs", {}).get("quant_max") == 2**16 - 1
        return torch.uint16 if is_16_bit and (is_input or ends & {"output", "fallback"}) else None

    return [TagQuantIO(dtype_of)]


def two_shards() -> list[Any]:
    from executorch.extension.llm.custom_ops.model_sharding import SplitGraph

    return [SplitGraph([1]), *integer_interface()]


def with_integer_interface() -> ExecutorchBackendConfig:
    from executorch.backends.qualcomm._passes.build_quant_io import BuildQuantIo

    planner = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    return ExecutorchBackendConfig(memory_planning_pass=planner, passes=[BuildQuantIo()])
