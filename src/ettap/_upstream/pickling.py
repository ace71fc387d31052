"""How the parts of an exported program, and the operators that a script defines, are pickled.

`torch.export.save` takes no edge graph, and drops metadata that partitioners read.
"""

import contextlib
import functools
import importlib
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cloudpickle
import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.backend._ops import BackendOpOverload
from executorch.exir.dialects.edge._ops import EdgeOpOverload, EdgeOpOverloadPacket
from executorch.exir.passes.replace_view_copy_with_view_pass import _ViewSpec
from executorch.exir.program._program import _register_no_decomp_op, transform_op_to_aten_op
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch._export.verifier import Verifier
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.simple_registry import singleton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export._unlift import GuardsFn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ettap._upstream import pytree, unchecked_config

Kernels = Mapping[str, Mapping[str, Callable[..., Any]]]
"""For each operator, such as "my_ops::mul3.out", its Python functions by dispatch key."""

_NAMESPACE = re.compile(r"(torch|exir)\.ops\b\.?(.*)")
_REGISTRATION = re.compile(r"registered at (.+\.py):\d+")
_DEFINED: list[Any] = []
"""An operator lasts as long as its `Library` object."""


def reduced(value: Any) -> Any:
    """For a pickler: a part of an exported program, as `__reduce__` would give it; else None."""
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
        made = _fake, (value.fake_mode, *layout, value.requires_grad, value.constant)
        return made if value.is_leaf else (*made, (), None, None, _give_a_history)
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
    if isinstance(value, EdgeOpOverloadPacket):
        return _operator, (f"edge.{value._parent_qualified_op_name.replace('::', '.')}", True)
    if isinstance(value, types.ModuleType) and (found := _NAMESPACE.match(vars(value)["__name__"])):
        return _operator, (found[2], found[1] == "exir")
    if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
        return importlib.import_module, (value.__name__,)  # Such as torch.backends, or a lazy one.
    if isinstance(value, GuardsFn):  # It only checks inputs, with a function that cannot travel.
        return GuardsFn, ()
    if isinstance(value, CustomOpDef):
        return _operator, (str(value._opoverload), False)
    if isinstance(value, pytree.TreeSpec) and value.type in pytree.SUPPORTED_NODES:
        is_known = value.type.__module__ in ("builtins", "collections")
        tables = (pytree.SUPPORTED_NODES, pytree.SUPPORTED_SERIALIZED_TYPES)
        entries = () if is_known else (tuple(table[value.type]) for table in tables)
        return _tree_spec, (value.type, value.context, value.children(), *entries)
    if isinstance(value, type(Verifier)) and "<locals>" in value.__qualname__:
        return EXIREdgeDialectVerifier, (unchecked_config(), True)
    return None


class _Place(int):
    """The position of a node in its graph."""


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


class _Computed(torch.autograd.Function):
    """An operation whose result is the very tensor that it is handed in a list."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0]


def _give_a_history(fake: FakeTensor, state: tuple[()]) -> None:
    """Autograd forbids writing into a leaf, and passes write into a buffer's value again."""
    with torch.enable_grad():
        _Computed.apply(torch.empty(0, requires_grad=True), [fake.requires_grad_(False)])


def _twin_of(op: Any) -> Any:
    """Lowering defines a twin of each operator that it must not decompose, as it needs one."""
    return transform_op_to_aten_op.get(str(op))


def _operator(path: str, is_exir: bool, twin_of: Any = None) -> Any:
    if twin_of is not None:
        _register_no_decomp_op(twin_of)
    return functools.reduce(
        getattr, filter(None, path.split(".")), exir_ops if is_exir else torch.ops
    )


def _tree_spec(kind: type, context: Any, children: list[Any], *entries: Any) -> Any:
    """A class of the user's inputs or outputs may not be registered in this process."""
    if kind not in pytree.SUPPORTED_NODES:
        (_, flatten, unflatten, with_keys), (_, name, to_text, from_text) = entries
        pytree._private_register_pytree_node(
            *(kind, flatten, unflatten),
            serialized_type_name=name,
            to_dumpable_context=to_text,
            from_dumpable_context=from_text,
            flatten_with_keys_fn=with_keys,
        )
    return pytree.TreeSpec(kind, context, children)


def sparing_live_classes() -> dict[int, Callable[..., Any]]:
    """What to call in place of cloudpickle's functions that make and fill a class, by their ids.

    Loading what this process has pickled would put copies in place of the user's own methods, and
    leave an empty namesake among the subclasses, where ExecuTorch looks for a backend.
    """
    module = cloudpickle.cloudpickle
    alive = dict(module._DYNAMIC_CLASS_TRACKER_BY_ID)
    make, fill = module._make_skeleton_class, module._class_setstate

    def made(*parts: Any) -> Any:
        *_, tracking_id, _extra = parts
        return alive[tracking_id] if tracking_id in alive else make(*parts)

    def filled(kind: type, state: Any) -> Any:
        return kind if kind in alive.values() else fill(kind, state)

    return {id(make): made, id(fill): filled}


def modules_that_define(targets: Iterable[Any]) -> list[types.ModuleType]:
    """Those whose import defines or implements the operators that these nodes call."""
    operators = {each._op if isinstance(each, EdgeOpOverload) else each for each in targets}
    names = {op.name() for op in operators if getattr(op, "namespace", "aten") != "aten"}
    files = {OPDEFS[name]._init_fn.__globals__.get("__file__") for name in names if name in OPDEFS}
    for name in names.intersection(torch._C._dispatch_get_all_op_names()):
        files.update(_REGISTRATION.findall(torch._C._dispatch_dump(name)))
    files.discard(None)
    loaded = (each for each in list(sys.modules.values()) if type(each) is types.ModuleType)
    return [module for module in loaded if vars(module).get("__file__") in files]


def is_undefined(target: Any) -> bool:
    """Whether it is the stub that reading an ETRecord leaves for an operator that is not here."""
    return getattr(target, "__qualname__", "").endswith("<locals>.fake_op")


class PythonOperators:
    """Operators that Python code defines. Unpickling this defines those that are missing."""

    def __init__(self, kernels: Kernels, is_wanted: Callable[[Any], bool]) -> None:
        """Those with `kernels`, and each `torch.library.custom_op` whose function is wanted."""
        self._kernels = {
            name: {"CompositeExplicitAutograd": custom._init_fn}
            for name, custom in OPDEFS.items()
            if is_wanted(custom._init_fn)
        } | {**kernels}

    def __reduce__(self) -> tuple[Any, ...]:
        """The functions come second, since they may refer to the operators."""
        schemas, functions = [], {}
        for name, by_key in self._kernels.items():
            with contextlib.suppress(AttributeError):  # Its library has been deleted.
                packet = _operator(".".join(name.replace("::", ".").split(".")[:2]), False)
                schemas += [str(getattr(packet, each)._schema) for each in packet.overloads()]
                fake = getattr(singleton.find(name).fake_impl.kernel, "func", None)
                functions[name] = by_key, OPDEFS[name]._abstract_fn if name in OPDEFS else fake
        return _define, (list(dict.fromkeys(schemas)),), functions, None, None, _implement


def _define(schemas: Sequence[str]) -> dict[str, Any]:
    """The library of each operator that was missing."""
    known, new = set(torch._C._dispatch_get_all_op_names()), {}
    for schema in schemas:
        if (name := schema.partition("(")[0]) not in known:
            namespace, _, rest = schema.partition("::")
            _DEFINED.append(library := torch.library.Library(namespace, "FRAGMENT"))
            library.define(rest)
            new[name] = library
    return new


def _implement(new: Mapping[str, Any], functions: Mapping[str, Any]) -> None:
    for name in new.keys() & functions.keys():
        by_key, fake = functions[name]
        for key, kernel in by_key.items():
            new[name].impl(name, kernel, key)
        if fake:
            torch.library.register_fake(name, fake, lib=new[name])
