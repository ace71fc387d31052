"""What coremltools' graph passes merge. Apple's compiler may fuse more, out of sight."""

from torch.fx import Node

from ettap.backends.generic import ARITHMETIC, BATCH_NORMS, GENERIC_FUSION, RESHAPES
from ettap.passes.graph.fusion import Fusion, FusionRules
from ettap.passes.graph.nodes import module_of, op_name
from ettap.passes.graph.stretches import PRODUCTS

_CORES = {"tanh", "erf", "maximum"}
_POINTWISE = ARITHMETIC | _CORES | {"pow"}
_LONGEST_ACTIVATION = 8


def _is_inner(node: Node) -> bool:
    """Indices and masks are shared and folded freely, which a tap on one would prevent."""
    if not node.meta["val"].is_floating_point():
        return True
    end = first = next(iter(node.users), node)
    for _ in range(_LONGEST_ACTIVATION):
        if not _is_part(end, first):
            break
        if _activation_to(end).issuperset(node.users):
            return True
        end = next(iter(end.users), end)
    return False


def _activation_to(end: Node) -> set[Node]:
    """The nodes of a gelu or leaky relu that is spelled out, and so reads its input twice."""
    inside, sources = {end}, set(_operands(end))
    while len(sources) > 1 and len(inside) < _LONGEST_ACTIVATION:
        if not _is_part(last := max(sources), end):
            break
        inside.add(last)
        sources = (sources - {last}) | set(_operands(last))
    is_whole = len(sources) == 1 and len(inside) > 1
    return inside if is_whole and not _CORES.isdisjoint(map(op_name, inside)) else set()


def _is_part(node: Node, like: Node) -> bool:
    return op_name(node) in _POINTWISE and module_of(node) == module_of(like)


def _operands(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if getattr(each.meta.get("val"), "ndim", 0)]


FUSION = FusionRules(
    pairs=(
        *GENERIC_FUSION.pairs,
        Fusion(PRODUCTS | BATCH_NORMS | ARITHMETIC, ARITHMETIC, with_constant=True),
        Fusion(RESHAPES, RESHAPES | {"bmm", "matmul"}),
    ),
    rebuilt=GENERIC_FUSION.rebuilt,
    is_inner=_is_inner,
    merges_outputs=True,
)
