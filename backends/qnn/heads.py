"""Where no tap may be when QNN splits an attention into its heads (`use_mha2sha`).

`ConvertMhaToSha` walks back from the product of probabilities and values to the projections, and
copies each node for each head. Where a node is an output, it joins the copies and gives that to
all the node's readers. That is right only for a value that has the heads and a single reader. The
product itself is joined on another axis, and silently spoils the model's output.
"""

from torch.fx import Graph, Node

from ettap.passes.graph.nodes import first_input, is_call, is_tensor, op_name

_SOFTMAXES = {"_softmax", "_safe_softmax"}
_PRODUCTS = {"matmul", "bmm"}
_PROJECTIONS = {"convolution", "linear", "mm", "addmm"}
_REACH = 4
"""The pass skips up to three nodes between two parts of its pattern."""


def inside_the_split(graph: Graph) -> set[Node]:
    """All that the pass rewrites, but the few values that it is known to join rightly."""
    barred: set[Node] = set()
    for softmax in (node for node in graph.nodes if op_name(node) in _SOFTMAXES):
        for *_, product in _paths_to(_PRODUCTS, softmax):
            for path in _paths_to({"permute_copy"}, product):
                walk = _back_to_the_projections(product)
                barred |= {product, *path, *(walk - _joinable(walk - {product}))}
    return barred


def _paths_to(operators: set[str], start: Node, reach: int = _REACH) -> list[list[Node]]:
    """The short ways from `start`, without it, to the nearest readers of these kinds."""
    paths = []
    for user in start.users if reach else ():
        if op_name(user) in operators:
            paths.append([user])
        else:
            paths += ([user, *rest] for rest in _paths_to(operators, user, reach - 1))
    return paths


def _back_to_the_projections(product: Node) -> set[Node]:
    head_size = product.meta["val"].shape[-1]
    walk, pending = set[Node](), [product]
    while pending:
        if (node := pending.pop()) in walk or not is_call(node):
            continue
        walk.add(node)
        if op_name(node) not in _PROJECTIONS or _rotates_a_head(node, head_size):
            pending += node.all_input_nodes
    return walk


def _rotates_a_head(node: Node, head_size: int) -> bool:
    """As SpinQuant's R3 does. The pass walks on through such a layer."""
    return bool(node.all_input_nodes[1].meta["val"].shape[:2] == (head_size, head_size))


def _joinable(walk: set[Node]) -> set[Node]:
    """The projections, the rotated queries, the scores and the probabilities."""
    scores = [n for n in walk if op_name(n) == "matmul" and n.meta["val"].dim() == 4]
    ends = [n for n in walk if op_name(n) in _SOFTMAXES | _PROJECTIONS]
    candidates = (*scores, *map(first_input, scores), *ends)
    return {node for node in candidates if is_tensor(node) and len(node.users) == 1}
