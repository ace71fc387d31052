"""Every private name of torch and ExecuTorch that ettap leans on, and every version difference.

Tested with executorch 1.5.1 and 1.6. A backend's own private names are in that backend's file.
Each other file here stands in for one hook that ExecuTorch lacks: see docs/upstreaming.md.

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
import inspect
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
from executorch.exir.dialects.backend._ops import BackendOpOverload
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.passes.replace_view_copy_with_view_pass import _ViewSpec
from executorch.exir.program._program import _register_no_decomp_op, transform_op_to_aten_op
from executorch.exir.tracer import _default_decomposition_table
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch._export.verifier import Verifier
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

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


def undecorated(function: Any) -> Any:
    """The function that does the work. ExecuTorch's logging decorator leaves no `__wrapped__`."""
    function = inspect.unwrap(function)
    inner = inspect.getclosurevars(function).nonlocals.get("func")
    return undecorated(inner) if inner else function


def runtime_classes() -> tuple[Any, Any, Any]:
    """A loaded program in its two forms, and a loaded method. All calls from Python use these."""
    from executorch.extension.pybindings import portable_lib

    return (
        portable_lib.ExecuTorchModule,
        portable_lib.ExecuTorchProgram,
        portable_lib.ExecuTorchMethod,
    )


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


def reduced(value: Any) -> Any:
    """For a pickler: a part of an exported program, as `__reduce__` would give it; else None.

    `torch.export.save` takes no edge graph, and drops metadata that partitioners read.
    """
    if isinstance(value, Graph):
        places = {node: _Place(index) for index, node in enumerate(value.nodes)}
        nodes = [
            (n.op, n.target, *torch.fx.map_arg((n.args, n.kwargs), places.__getitem__), n.name)
            for n in places
        ]
        return _graph, (nodes, value._codegen), [n.meta for n in places], None, None, _give_metas
    if isinstance(value, Node):
        return _node_in, (value.graph, value.name)
    if isinstance(value, GraphModule):
        return GraphModule, (torch.nn.Module(), Graph()), vars(value), None, None, _fill_module
    if isinstance(value, _ViewSpec):  # Until it has its state, any attribute of it is an error.
        return object.__new__, (_ViewSpec,), vars(value), None, None, _fill_spec
    if isinstance(value, FakeTensor):
        layout = tuple(value.shape), value.stride(), value.dtype, value.device
        return _fake, (value.fake_mode, *layout, value.requires_grad, value.constant)
    if isinstance(value, FakeTensorMode):
        names = ("shape_env", "allow_non_fake_inputs", "allow_fallback_kernels", "static_shapes")
        return functools.partial(FakeTensorMode, **{n: getattr(value, n) for n in names}), ()
    if isinstance(value, ShapeEnv):
        return ShapeEnv, (), {**vars(value), "tracked_fakes": [], "fake_tensor_cache": {}}
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return type(value), (value.node,)
    if isinstance(value, SymNode):
        return SymNode, (value._expr, value.shape_env, value.pytype, value._hint)
    if isinstance(value, EdgeOpOverload):
        dialect = "backend" if isinstance(value, BackendOpOverload) else "edge"
        return _operator, (f"{dialect}.{value._op}", True, _twin_of(value._op))
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _operator, (str(value), False, _twin_of(value))
    if isinstance(value, torch._ops.HigherOrderOperator):
        return _operator, (f"higher_order.{value.name()}", False)
    if isinstance(value, type(Verifier)) and "<locals>" in value.__qualname__:
        return EXIREdgeDialectVerifier, (unchecked_config(), True)
    return None


class _Place(int):
    """Of a node in its graph."""


def _graph(nodes: Sequence[tuple[Any, ...]], codegen: Any) -> Graph:
    graph, made = Graph(), list[Node]()
    for op, target, args, kwargs, name in nodes:
        args, kwargs = torch.fx.node.map_aggregate(
            (args, kwargs), lambda value: made[value] if isinstance(value, _Place) else value
        )
        made.append(graph.create_node(op, target, args, dict(kwargs), name))
        made[-1].name = name
    graph.set_codegen(codegen)
    return graph


def _give_metas(graph: Graph, metas: Sequence[dict[str, Any]]) -> None:
    for node, meta in zip(graph.nodes, metas, strict=True):
        node.meta = meta


def _node_in(graph: Graph, name: str) -> Node | None:
    return next((node for node in graph.nodes if node.name == name), None)


def _fill_module(module: GraphModule, state: dict[str, Any]) -> None:
    vars(module).update(state)
    module.graph = state["_graph"]


def _fill_spec(spec: Any, state: dict[str, Any]) -> None:
    object.__getattribute__(spec, "__dict__").update(state)


def _fake(mode: FakeTensorMode, *layout: Any) -> Any:
    shape, strides, dtype, device, requires_grad, constant = layout
    fake: Any
    if all(type(size) is int for size in (*shape, *strides)):  # Many times as quick.
        fake = FakeTensor(
            mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device
        )
    else:
        with mode, mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
            fake = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    fake.constant = constant
    return fake.requires_grad_(requires_grad)


def _twin_of(op: Any) -> Any:
    """Lowering defines a twin of each operator that it must not decompose, as it needs one."""
    return transform_op_to_aten_op.get(str(op))


def _operator(path: str, is_exir: bool, twin_of: Any = None) -> Any:
    if twin_of is not None:
        _register_no_decomp_op(twin_of)
    return functools.reduce(getattr, path.split("."), exir_ops if is_exir else torch.ops)
