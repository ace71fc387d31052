"""What a change means for a partitioner. `fix` verifies with the very code that `apply` runs."""

import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import Any

from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor
from torch.fx import GraphModule, Node

from ettap._files import scratch
from ettap._upstream import pytree
from ettap.backends import backend_for
from ettap.etrecord.pte import fingerprint, written_data
from ettap.partitioner_wrappers.configuring import compressions_of, configured, converter_of
from ettap.partitioner_wrappers.restricting import ExcludingPartitioner
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.passes import selectors
from ettap.passes.graph.nodes import (
    all_operators,
    is_delegate_call,
    is_quantization,
    module_of,
    op_name,
)
from ettap.passes.selectors import Selector
from ettap.passes.snapshot import lowered_module
from ettap.report.fix_file import Change, Place
from ettap.targets.raw import digest_of


def selector_of(*places: Place) -> Selector:
    def one(place: Place) -> Selector:
        ways: dict[Any, str | None] = {
            selectors.modules: place.module,
            selectors.ops: place.op,
            selectors.nodes: place.node,
        }
        parts: list[Selector] = [way(name) for way, name in ways.items() if name]
        return functools.reduce(operator.and_, parts)

    # Hundreds of nested brackets would be too deep for Python, so names of one kind go together.
    modules = [place.module for place in places if place.module and not (place.op or place.node)]
    nodes = [place.node for place in places if place.node and not (place.op or place.module)]
    others = [p for p in places if p.op or (p.module and p.node)]
    plain = [
        way(*names)
        for way, names in ((selectors.modules, modules), (selectors.nodes, nodes))
        if names
    ]
    return functools.reduce(operator.or_, [*plain, *map(one, others)])


def settings_of(change: Change) -> dict[str, Any]:
    """For `configured`."""
    settings = {
        "without_passes": list(change.without_passes),
        "fp32": change.fp32 and selector_of(*change.fp32),
        "cpu_only": change.cpu_only,
        "compression": change.compression,
        "uncompressed": change.uncompressed and selector_of(*change.uncompressed),
    }
    return {name: value for name, value in settings.items() if value}


def mended(partitioner: Partitioner, change: Change) -> Partitioner:
    if isinstance(partitioner, TappingPartitioner):
        inner = mended(partitioner.inner, change)
        return TappingPartitioner(inner, partitioner.taps, tap_budget=partitioner.tap_budget)
    if (settings := settings_of(change)) and converter_of(partitioner):
        if change.compression not in compressions_of(partitioner):
            settings.pop("compression", None)
        partitioner = configured(partitioner, **settings)
    if change.off:
        return ExcludingPartitioner(partitioner, selector_of(*change.off))
    return partitioner


def classes_of(partitioners: Sequence[Partitioner]) -> tuple[str, ...]:
    return tuple(type(unwrapped(each)).__name__ for each in partitioners)


def digest_of_graph(graph: GraphModule) -> str:
    """Calibration on other data, and training, leave it as it is."""

    def described(node: Node) -> Any:
        kinds = Node if is_quantization(node) else Node | int | str
        given = [
            str(x) for x in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(x, kinds)
        ]
        types = [
            (str(value.dtype), [size if isinstance(size, int) else None for size in value.shape])
            for value in pytree.tree_leaves(node.meta.get("val"))
            if hasattr(value, "shape")
        ]
        return node.name, op_name(node), module_of(node), given, types

    nodes = list(map(described, all_operators(graph)))
    return hashlib.sha256(repr(nodes).encode()).hexdigest()[:32]


def digest_of_program(program: ExecutorchProgramManager) -> str:
    """Of its bytes. Where a backend's differ from build to build: of all that it compiled."""
    emitted = [program.exported_program(name) for name in sorted(program.methods)]
    calls = (n for each in emitted for n in all_operators(each.graph_module) if is_delegate_call(n))
    modules, digest = list(map(lowered_module, calls)), hashlib.sha256()
    if all(backend_for(each.backend_id).has_steady_payload for each in modules):
        with scratch() as folder:
            data = written_data(program, folder)
            return fingerprint(program) + (fingerprint(data) if data else "")
    for graph in (*emitted, *(each.original_module for each in modules)):
        weights = [
            x for x in (graph.state_dict | graph.constants).values() if isinstance(x, Tensor)
        ]
        digest.update(f"{graph.graph_module.code} {digest_of(weights)}".encode())
    digest.update(repr([(each.backend_id, each.compile_specs) for each in modules]).encode())
    return digest.hexdigest()
