"""The edge graph for Model Explorer, with an overlay that colours nodes by local error."""

import contextlib
import io
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch.fx import Node

from ettap._files import StrPath, replacing, writable, write_text
from ettap.errors import EttapError
from ettap.judge.status import Finding, prove
from ettap.measure.run import MeasuredRun
from ettap.passes.graph.nodes import module_of
from ettap.report.report import Report

_BEST_DB, _WORST_DB = 160.0, -40.0
_WRONG, _UNJUDGED = "#e5484d", "#c4c9d1"


def check_overlay(folder: StrPath) -> None:
    """Before any long work."""
    if find_spec("model_explorer") is None:
        raise EttapError("The overlay needs Model Explorer. Install ettap's `explorer` extra.")
    try:
        Path(folder).mkdir(exist_ok=True)
    except OSError as error:
        raise EttapError(f"Cannot make the folder {str(folder)!r}: {error.strerror}.") from error
    writable(Path(folder, "forward.graph.json"))


def with_overlay(
    report: Report, methods: Mapping[str, MeasuredRun], folder: StrPath | None
) -> Report:
    """A file that cannot be written must not cost the verdict."""
    try:
        for method, measured in methods.items() if folder is not None else ():
            _write_overlay(measured, method, Path(folder or ""))
    except EttapError as error:
        return replace(report, notes=[*report.notes, f"There is no overlay. {error}"])
    return report


def _write_overlay(measured: MeasuredRun, method: str, folder: StrPath) -> None:
    """`METHOD.graph.json` has the nodes, by module; `METHOD.local_sqnr.json` colours them."""
    from executorch.devtools.visualization.visualization_utils import visualize_with_clusters
    from model_explorer import node_data_builder as data

    def path_of(node: Node) -> str | None:
        while node in measured.graph.constants:
            if not node.users:
                return "unused weights"
            node = next(iter(node.users))
        return module_of(node) or None

    stem = method.replace("/", "_")
    with replacing(Path(folder, f"{stem}.graph.json")) as scratch:
        with contextlib.redirect_stdout(io.StringIO()):
            visualize_with_clusters(
                measured.graph.program,
                json_file_name=str(scratch),
                get_node_partition_name=lambda node: None,
                get_node_qdq_cluster_name=path_of,
            )
        graph_id = json.loads(scratch.read_bytes())["graphs"][0]["id"]
    results = {
        node.name: data.NodeDataResult(_value(item), _colour(item))
        # A node that several stretches share shows the best: that is one in which it is right.
        for item in sorted(prove(measured.run).findings, key=_value)
        if item.measurement.row
        for node in measured.stretch(item.measurement).nodes
        if node not in measured.graph.constants
    }
    gradient = [data.GradientItem(0, "#f9dc7c"), data.GradientItem(1, "#8fd6a8")]
    overlay: Any = data.GraphNodeData(
        results,
        name="local SQNR (dB)",
        gradient=gradient,
        hideInChildrenStatsTable=True,
        hideAggregatedStats=["sum"],
    )
    text = data.ModelNodeData({graph_id: overlay}).to_json_string()
    write_text(Path(folder, f"{stem}.local_sqnr.json"), text)


def _value(item: Finding) -> float:
    """JSON has no infinity."""
    sqnr = item.measurement.suspect.local_sqnr
    return _WORST_DB if math.isnan(sqnr) else round(min(_BEST_DB, max(_WORST_DB, sqnr)), 1)


def _colour(item: Finding) -> str | None:
    return _WRONG if item.is_culprit else None if item.status == "ok" else _UNJUDGED
