import json

import pytest

import ettap
from benchmarks.faults import Fault, planted
from tests.support.nets import net


def test_model_explorer_loads_the_graph_and_its_colours(tmp_path):
    pytest.importorskip("model_explorer")
    import dacite
    from model_explorer import graph_builder, node_data_builder

    with planted(Fault("stem")):
        ettap.diagnose(*net(), check_fidelity=False, overlay=tmp_path / "view")

    (stored,) = json.loads((tmp_path / "view" / "forward.graph.json").read_text())["graphs"]
    graph = dacite.from_dict(graph_builder.Graph, stored)
    colours = json.loads((tmp_path / "view" / "forward.local_sqnr.json").read_text())
    overlay = dacite.from_dict(
        node_data_builder.GraphNodeData, colours[graph.id], dacite.Config(strict=True)
    )
    places = {node.id: node.namespace for node in graph.nodes}
    assert overlay.results.keys() <= places.keys()
    red = {places[name] for name, result in overlay.results.items() if result.bgColor}
    assert red == {"cluster (stem)", "cluster (norm)", "cluster (act)"}
