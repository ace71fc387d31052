"""An ETRecord that the stock Inspector reads rightly, with ettap's manifest inside."""

import io
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap._files import StrPath, existing, replacing, writable
from ettap.errors import EttapError, EttapWarning, first_line
from ettap.etrecord.arguments import GivenCalls, for_program
from ettap.etrecord.describe import describe
from ettap.etrecord.inputs import laid_out, slots_of_graph
from ettap.etrecord.limits import inspector_limits
from ettap.etrecord.manifest import Manifest, Record, skipped_taps
from ettap.etrecord.stock import stock_etrecord
from ettap.etrecord.twins import merged_taps
from ettap.passes.graph.nodes import first_input, is_getitem, op_name

_MANIFEST_KEY = "ettap"
# `parse_etrecord` passes over an unknown entry only if its name has this ending.
_LATER_CALLS = "ettap_later_calls_constants"


@_upstream.exclusive()
def save_etrecord(
    program: ExecutorchProgramManager, path: StrPath, inputs: GivenCalls, *, method: str = "forward"
) -> None:
    """Write all that is needed to compare a run of `program` with PyTorch, in any process.

    Warns if the stock Inspector cannot be right about this program; docs/inspector.md lists why.

    Args:
        program: The result of `to_executorch()`, lowered with a `TappingPartitioner`.
        path: The file to write. It is replaced only once the new one is whole.
        inputs: What the program will be run on: a tuple, or a list of tuples for several calls.
        method: The one method that this record describes.

    Raises:
        EttapError: If a tap did not arrive as an output of its own, or the inputs do not fit.
    """
    writable(path)
    record = describe(program, method)
    slots = slots_of_graph(record.reference)
    calls = [laid_out(call, slots) for call in for_program(record.reference, inputs)]
    if merged := merged_taps(program, record):
        raise EttapError(
            "The backend has merged some taps with other outputs, which its runtime binds wrongly. "
            f"Lower again with taps=~ettap.taps.nodes({', '.join(map(repr, merged))}), or use "
            "`ettap lower`, which leaves them out by itself."
        )
    for limit in inspector_limits(record.manifest, record.reference, len(calls)):
        warnings.warn(limit, EttapWarning, stacklevel=2)
    with replacing(path) as new:
        write_record(replace(record, calls=calls), program.delegate_map[method], new)


def write_record(record: Record, delegate_map: Mapping[Any, Any], path: Path) -> None:
    """Changes the record's reference."""
    manifest, (first, *later) = record.manifest, record.calls
    extras = {_MANIFEST_KEY: manifest.to_dict()}
    stock_etrecord(delegate_map, record.reference, manifest.instructions, first, extras).save(path)
    with (
        zipfile.ZipFile(path, "a") as archive,
        archive.open(_LATER_CALLS, "w", force_zip64=True) as entry,
    ):
        torch.save(later, entry)


def value_nodes(reference: ExportedProgram, manifest: Manifest) -> dict[str, Node]:
    """The nodes of a stored reference by the manifest's names: a getitem's leads to its copy."""
    nodes = {n.meta.get("debug_handle"): n for n in reference.graph.nodes if not is_getitem(n)}
    return {name: nodes[handle] for name, handle in manifest.handles.items() if handle in nodes}


def _restore(reference: ExportedProgram, manifest: Manifest) -> None:
    """Take out the copies that `stock_etrecord` added, and give the nodes their names back."""
    late = {read.node for read in manifest.late_reads}
    for name, node in value_nodes(reference, manifest).items():
        if (
            op_name(node) == "alias_copy"
            and name not in late
            and is_getitem(item := first_input(node))
        ):
            item.meta, item.name = node.meta, name
            node.replace_all_uses_with(item)
            reference.graph.erase_node(node)
        else:
            node.name = name


def manifest_of(etrecord: Any) -> Manifest:
    data = _upstream.delegate_map_of(etrecord).get(_MANIFEST_KEY)
    if data is None:
        raise EttapError(
            "This ETRecord was not written by ettap, so its outputs cannot be told apart. "
            "Write it with ettap.save_etrecord."
        )
    return Manifest.from_dict(data)


@_upstream.exclusive()
def load_record(path: StrPath) -> Record:
    """Read what `save_etrecord` wrote. Like any ETRecord, the file must be trusted."""
    from executorch.devtools.etrecord import parse_etrecord

    file = existing(path, "ETRecord", kinds=["record"])
    try:
        etrecord = parse_etrecord(str(file))
        manifest = manifest_of(etrecord)
        with zipfile.ZipFile(file) as archive:
            later = torch.load(io.BytesIO(archive.read(_LATER_CALLS)), weights_only=True)
    except EttapError:
        raise
    except Exception as error:
        raise EttapError(
            f"{str(file)!r} cannot be read as an ETRecord ({first_line(error)}). "
            "If it was cut short, copy it again; ettap.save_etrecord writes a new one."
        ) from error
    _restore(reference := etrecord.edge_dialect_program, manifest)
    if manifest.skipped is None:
        manifest = replace(manifest, skipped=skipped_taps(reference, manifest.instructions, {}))
    return Record(manifest, reference, [_upstream.inputs_of(etrecord), *later])
