"""Whatever is taken out of a partition, what is left of it can be lowered."""

from graphlib import TopologicalSorter

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx import Graph

from ettap.passes.untag import untag


@st.composite
def sums(draw):
    """A graph of sums, their partitions, those that read only the weight, and some to take out."""
    graph = Graph()
    nodes = [graph.placeholder("weight"), graph.placeholder("x")]
    constants, tags, partition = {nodes[0]}, {}, 0
    for _ in range(draw(st.integers(2, 10))):
        terms = tuple(nodes[draw(st.integers(0, len(nodes) - 1))] for _ in range(2))
        nodes.append(graph.call_function(torch.ops.aten.add.Tensor, terms))
        constants.update(nodes[-1:] * constants.issuperset(terms))
        place = draw(st.sampled_from(["same", "same", "next", "portable"])) if tags else "same"
        partition += place != "same"
        if place != "portable":
            tags[nodes[-1]] = nodes[-1].meta["delegation_tag"] = f"tag{partition}"
    graph.output([node for node in nodes if not node.users])
    return (
        graph,
        tags,
        constants,
        draw(st.sets(st.sampled_from(list(tags)), min_size=1, max_size=3)),
    )


@settings(max_examples=1000)
@given(sums())
def test_no_partition_waits_for_itself_and_only_constants_follow_what_leaves(case):
    graph, tags, constants, off = case

    untag(graph, tags, off, constants)

    step = {node: node.meta.get("delegation_tag", node) for node in graph.nodes}
    steps = TopologicalSorter()
    for node in graph.nodes:
        steps.add(step[node], *{step[each] for each in node.all_input_nodes} - {step[node]})
    steps.prepare()  # It raises on a cycle.
    assert off <= {node for node in tags if step[node] is node} <= off | constants
