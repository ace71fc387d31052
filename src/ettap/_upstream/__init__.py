"""Every private name of torch and ExecuTorch that ettap leans on, and every version difference.

Tested with executorch 1.5.1 and 1.6. A backend's own private names are in that backend's file.
`deferred`, `sinks` and `pte_header` each stand in for a hook that ExecuTorch lacks: see
docs/upstreaming.md.

Most of this file would go if ExecuTorch had:
- in an `ETRecord`, each instruction's output handles in order, and a field for extensions;
- `EdgeProgramManager.with_programs`, ordered `methods`, and a `to_backend` that leaves its
  argument's tables alone;
- a lowering that decomposes the preserved operators which no partitioner took;
- public names for edge operators and their schemas;
- several `data_path`s in the Python runtime, and a deserializer for XNNPACK's payload.
"""

import contextlib
import copy
import functools
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.utils._pytree as pytree
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir._serialize._flatbuffer import _flatc_decompile
from executorch.exir.backend.backend_api import validation_disabled
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.tracer import _default_decomposition_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule

__all__ = ["pytree", "validation_disabled"]

SEGMENT_ALIGNMENT = 65536
_Result = TypeVar("_Result")
_TRACING = threading.RLock()

ALIAS_COPY = exir_ops.edge.aten.alias_copy.default
VIEW_COPY = exir_ops.edge.aten.view_copy.default


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Exporting and lowering patch globals of torch, so threads take turns at ettap's functions."""
    with _TRACING:
        yield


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


def argument_types(op: Any) -> dict[str, str]:
    """By name, in order, as its schema spells them: "Tensor", "ScalarType"."""
    return {each.name: str(each.real_type) for each in op._schema.arguments}


def aten_of(op: Any) -> Any:
    """The ATen operator behind an edge operator; any other is returned as it is."""
    return op._op if type(op).__name__ == "EdgeOpOverload" else op


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Those that `to_edge` applies."""
    return dict(_default_decomposition_table().items())


def mutates(op: Any) -> bool:
    return hasattr(op, "_schema") and bool(op._schema.is_mutable)


def returns_list(op: Any) -> bool:
    """Whether `op` returns `Tensor[]`, as split does, and not a fixed number of tensors."""
    returns = op._schema.returns if hasattr(op, "_schema") else []
    return len(returns) == 1 and isinstance(returns[0].type, torch.ListType)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments] if hasattr(op, "_schema") else []


def tensor_arguments(op: Any) -> list[int]:
    """The positions of the arguments that must be tensors."""
    arguments = op._schema.arguments if hasattr(op, "_schema") else []
    return [i for i, item in enumerate(arguments) if isinstance(item.type, torch.TensorType)]


def example_of(size: Any) -> Any:
    """The value that a symbolic size had when the model was exported."""
    return (size.node.hint or 2) if isinstance(size, torch.SymInt) else size


def guards_of(
    program: torch.export.ExportedProgram, arguments: Any
) -> Callable[[Sequence[Any]], bool]:
    """A test of flat inputs against what export assumed of their sizes, such as being even.

    `arguments` are those of any one call, as a pair of a tuple and a dict.
    """
    if not getattr(program, "_guards_code", None):
        return lambda inputs: True
    duplicate = copy.copy(program)
    duplicate.example_inputs = arguments
    try:
        guards: Any = duplicate.module()._guards_fn
    except Exception:  # An edited graph may not unlift, and then no size is known to be valid.
        return lambda inputs: False

    def hold(inputs: Sequence[Any]) -> bool:
        try:
            guards(*inputs)
        except (AssertionError, ArithmeticError):
            return False
        return True

    return hold


def copy_without_weights(
    program: torch.export.ExportedProgram, instead: Mapping[int, Any] | None = None
) -> torch.export.ExportedProgram:
    """A program whose graph and tables may be changed.

    Its tensors are the original's, or what `instead` has for their `id`.
    """
    tensors = [*program.state_dict.values(), *program.constants.values()]
    duplicate = copy.deepcopy(
        program, {id(tensor): tensor for tensor in tensors} | {**(instead or {})}
    )
    # Copying a graph renames nodes such as `input`, and leaves the signature behind.
    for node, original in zip(duplicate.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name
    return duplicate


def with_own_tables(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Lowering takes the constants that a delegate gets out of the table of the program given."""
    duplicate = copy.copy(program)
    duplicate._constants, duplicate._state_dict = dict(program.constants), dict(program.state_dict)
    return duplicate


def unchecked_config() -> EdgeCompileConfig:
    """For a graph, or a part of one, that was verified once."""
    return EdgeCompileConfig(_check_ir_validity=False)


def edge_manager(programs: Any, constant_methods: Any = None) -> EdgeProgramManager:
    """For edge graphs that were verified once."""
    return EdgeProgramManager(programs, constant_methods, unchecked_config())


def to_edge_transform_and_lower(partitioning: Callable[[], _Result]) -> _Result:
    """Do `partitioning` under this name, which MLX's and Core AI's partitioners ask of a caller."""
    return partitioning()


def constant_methods_of(edge: EdgeProgramManager) -> Any:
    return edge._config_methods


def with_plain_containers(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A copy whose inputs and outputs are in tuples, lists and dicts, and in no other class."""

    def plain(spec: Any) -> Any:
        if spec is None or spec.is_leaf():
            return spec
        children, keys = list(map(plain, spec.children())), spec.context
        if spec.type is list:
            return pytree.TreeSpec(list, None, children)
        keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys
        if isinstance(keys, list) and len(keys) == len(children):
            return pytree.TreeSpec(dict, keys, children)
        return pytree.TreeSpec(tuple, None, children)

    duplicate = copy_without_weights(program)
    for signature in filter(None, (entry.signature for entry in duplicate.module_call_graph)):
        signature.in_spec, signature.out_spec = plain(signature.in_spec), plain(signature.out_spec)
    duplicate.example_inputs = None
    return duplicate


def methods_in_order(edge: EdgeProgramManager) -> list[str]:
    """`methods` is a set, and backends that compile methods together depend on their order."""
    return list(edge._edge_programs)


def join_ptd_files(files: Sequence[Path], to: Path) -> None:
    from executorch.exir._serialize._cord import Cord
    from executorch.exir._serialize._named_data_store import NamedDataStore
    from executorch.exir._serialize.data_serializer import DataPayload
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    serializer, store = FlatTensorSerializer(), NamedDataStore()
    for file in files:
        part = serializer.deserialize(Cord(file.read_bytes()))
        for key, entry in part.named_data.items():
            data = part.buffers[entry.buffer_index]
            store.add_named_data(key, data, SEGMENT_ALIGNMENT, tensor_layout=entry.tensor_layout)
    with to.open("wb") as sink:
        serializer.serialize(DataPayload(store.buffers, store.pte_data)).write_to_file(sink)


def flatbuffer_to_dict(data: bytes, schema: bytes) -> dict[str, Any]:
    """Decode a flatbuffer with the flatc that ships inside ExecuTorch."""
    from ettap._files import scratch  # Here, so that the passes can be taken without it.

    with scratch() as folder:
        (folder / "schema.fbs").write_bytes(schema)
        (folder / "data.bin").write_bytes(data)
        _flatc_decompile(str(folder), str(folder / "schema.fbs"), str(folder / "data.bin"))
        text = (folder / "data.json").read_text("utf-8")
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


def observers_of(annotated: GraphModule) -> dict[Any, Any]:
    """The fresh observers that `prepare_pt2e` would put in, by node or by value and reader."""
    from torchao.quantization.pt2e import prepare

    specs = prepare._get_edge_or_node_to_qspec(annotated)
    return dict(prepare._get_obs_or_fq_map(observer_groups(annotated), specs, False))


def observer_groups(annotated: GraphModule) -> dict[Any, int]:
    """The same places. Those with one number share an observer."""
    from torchao.quantization.pt2e import prepare

    specs = prepare._get_edge_or_node_to_qspec(annotated)
    return dict(prepare._get_edge_or_node_to_group_id(specs))
