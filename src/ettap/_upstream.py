"""Every private name of torch and ExecuTorch that ettap leans on, and every version difference.

Tested with executorch 1.5.1 and 1.6. A backend's own private names are in that backend's file.
"""

import copy
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.utils._pytree as pytree
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir._serialize._flatbuffer import _flatc_decompile
from executorch.exir._serialize._program import (
    PTEFile,
    deserialize_pte_binary,
    serialize_pte_binary,
)
from executorch.exir.dialects._ops import ops as exir_ops
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

__all__ = ["PTEFile", "pytree"]

ALIAS_COPY = exir_ops.edge.aten.alias_copy.default


def per_tensor_pair() -> tuple[Any, Any]:
    """The edge operators that quantize and dequantize with one scale."""
    import torch.ao.quantization.fx._decomposed  # noqa: F401

    ops = exir_ops.edge.quantized_decomposed
    return ops.quantize_per_tensor.default, ops.dequantize_per_tensor.default


def is_fake(tensor: object) -> bool:
    """Whether this is the weightless stand-in that `to_backend` shows to a partitioner."""
    return isinstance(tensor, FakeTensor)


def qualified_name(op: Any) -> str | None:
    """`aten::add` for any overload or packet of that operator, ATen or edge; else None."""
    if hasattr(op, "_schema"):
        return str(op._schema.name)
    return getattr(op, "_qualified_op_name", None)


def returns_list(op: Any) -> bool:
    """Whether `op` returns `Tensor[]`, as split does, and not a fixed number of tensors."""
    returns = op._schema.returns if hasattr(op, "_schema") else []
    return len(returns) == 1 and isinstance(returns[0].type, torch.ListType)


def on_erase(module: GraphModule, hook: Callable[[Node], None]) -> Callable[[], None]:
    """Call `hook` before a node of `module` is erased. Returns the function that stops this."""
    module._register_erase_node_hook(hook)
    return lambda: module._unregister_erase_node_hook(hook)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments] if hasattr(op, "_schema") else []


def example_of(size: Any) -> Any:
    """The value that a symbolic size had when the model was exported."""
    return (size.node.hint or 2) if isinstance(size, torch.SymInt) else size


def copy_without_weights(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A program whose graph and tables may be changed. Its tensors are the original's."""
    tensors = [*program.state_dict.values(), *program.constants.values()]
    duplicate = copy.deepcopy(program, {id(tensor): tensor for tensor in tensors})
    # Copying a graph renames nodes such as `input`, and leaves the signature behind.
    for node, original in zip(duplicate.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name
    return duplicate


def edge_manager(programs: Any, like: EdgeProgramManager | None = None) -> EdgeProgramManager:
    """A manager for graphs that were verified once, with the constant methods of `like`."""
    config = EdgeCompileConfig(_check_ir_validity=False)
    return EdgeProgramManager(programs, like._config_methods if like else None, config)


def methods_in_order(edge: EdgeProgramManager) -> list[str]:
    """`methods` is a set, and backends that compile methods together depend on their order."""
    return list(edge._edge_programs)


def read_pte(data: bytes) -> PTEFile:
    return deserialize_pte_binary(data)


def write_pte(pte: PTEFile) -> bytes:
    return bytes(serialize_pte_binary(pte, extract_delegate_segments=True))


def flatbuffer_to_dict(data: bytes, schema: bytes) -> dict[str, Any]:
    """Decode a flatbuffer with the flatc that ships inside ExecuTorch."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "schema.fbs").write_bytes(schema)
        (folder / "data.bin").write_bytes(data)
        _flatc_decompile(name, str(folder / "schema.fbs"), str(folder / "data.bin"))
        text = (folder / "data.json").read_text()
    # flatc spells infinity in a way that is not JSON.
    decoded: dict[str, Any] = json.loads(
        text.replace(": inf", ": Infinity").replace(": -inf", ": -Infinity")
    )
    return decoded


def new_etrecord(
    reference: torch.export.ExportedProgram,
    *,
    handles: dict[int, list[int]],
    output_counts: dict[int, int],
    delegate_map: dict[str, Any],
    inputs: Sequence[Any],
) -> Any:
    """An ETRecord of one method, saved as "forward", the only one that the Inspector reads."""
    from executorch.devtools.etrecord import ETRecord

    return ETRecord(
        edge_dialect_program=reference,
        _debug_handle_map={"forward": handles},
        _delegate_map=delegate_map,
        _instruction_id_to_num_outs_map={"forward": output_counts},
        _representative_inputs=list(inputs),
    )


def delegate_map_of(etrecord: Any) -> dict[str, Any]:
    return etrecord._delegate_map or {}


def inputs_of(etrecord: Any) -> list[Any]:
    return list(etrecord._representative_inputs or ())


def etrecord_of(inspector: Any) -> Any:
    return inspector._etrecord
