"""A PT2E quantizer's annotations, as values that can be taken apart and mixed."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

Annotations = Mapping[Node, Any]


def taken_from(model: GraphModule) -> dict[Node, Any]:
    """The graph is left without any."""
    found = {node: node.meta.pop(Q_ANNOTATION_KEY, None) for node in model.graph.nodes}
    return {node: annotation for node, annotation in found.items() if annotation}


def put_on(model: GraphModule, annotations: Annotations) -> GraphModule:
    taken_from(model)
    for node, annotation in annotations.items():
        node.meta[Q_ANNOTATION_KEY] = annotation
    return model


def heads(annotations: Annotations) -> dict[Node, Node]:
    """For each node, the first of its layer.

    A layer has its fused activation, and the views and slices that only inherit its range.
    """
    found: dict[Node, Node] = {}
    for node in annotations:
        before = _fused_to(node, annotations) or _inherits_from(node, annotations)
        found[node] = found.get(before, node) if before else node
    return found


def _fused_to(node: Node, annotations: Annotations) -> Node | None:
    own = annotations[node]
    if own.output_qspec is None or any((own.input_qspec_map or {}).values()):
        return None
    sources = (n for n in node.all_input_nodes[:1] if n in annotations and len(n.users) == 1)
    return next((n for n in sources if annotations[n].output_qspec is None), None)


def _inherits_from(node: Node, annotations: Annotations) -> Node | None:
    spec = annotations[node].output_qspec
    source = spec.edge_or_node if isinstance(spec, SharedQuantizationSpec) else None
    return source if source in node.all_input_nodes[:1] else None


def whole_layers(annotations: Annotations, chosen: Collection[Node]) -> set[Node]:
    """With the nodes that cannot stay quantized without them."""
    found = set(chosen)
    for node in filter(found.__contains__, reversed(list(annotations))):
        found.update(filter(None, [_fused_to(node, annotations)]))
    for node in annotations:
        if (_fused_to(node, annotations) or _inherits_from(node, annotations)) in found:
            found.add(node)
    return found


def without(annotations: Annotations, nodes: Collection[Node]) -> dict[Node, Any]:
    """A spec that was shared with a removed one takes its place."""
    removed: dict[Any, Any] = {}
    for node in filter(annotations.__contains__, nodes):
        removed[node] = annotations[node].output_qspec
        removed |= {(n, node): s for n, s in (annotations[node].input_qspec_map or {}).items()}

    def standing(spec: Any) -> Any:
        while isinstance(spec, SharedQuantizationSpec) and spec.edge_or_node in removed:
            spec = removed[spec.edge_or_node]
        return spec

    return {
        node: replace(
            own,
            input_qspec_map={n: standing(s) for n, s in (own.input_qspec_map or {}).items()},
            output_qspec=standing(own.output_qspec),
        )
        for node, own in annotations.items()
        if node not in nodes
    }


def mixed(base: Annotations, finer: Annotations, chosen: Collection[Node]) -> dict[Node, Any]:
    """The chosen layers as `finer` has them, and the others as `base` does."""
    if not (nodes := whole_layers(base, chosen)):
        return dict(base)
    both = without(base, nodes) | without(finer, finer.keys() - nodes)
    return {node: both[node] for node in sorted(both)}
