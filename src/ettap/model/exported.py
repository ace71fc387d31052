"""What is being diagnosed: the user's model and inputs, checked and exported."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ettap import _upstream
from ettap._files import StrPath, existing
from ettap._limits import NODES
from ettap._upstream import pytree
from ettap.errors import EttapError, first_line
from ettap.etrecord.arguments import GivenCalls, calls_in, for_export, for_program
from ettap.etrecord.inputs import (
    Call,
    in_layout,
    laid_out,
    slots_of_graph,
)
from ettap.model.input_files import InputFiles
from ettap.passes.graph.nodes import is_call, is_quantization, module_of, op_name

Model = nn.Module | ExportedProgram | StrPath | Mapping[str, ExportedProgram]

_MADE_UP = "The inputs were made up, and many faults show only on real data. Give real inputs."


@dataclass(frozen=True)
class ExportedModel:
    """An exported program with its calls, and the module behind it if that is known."""

    exported: ExportedProgram
    module: nn.Module | None
    """A copy of the user's module, as it was before export."""
    given: list[Call]
    """The inputs as the user gave them."""
    calls: list[Call]
    """The same, in the memory layout that the program expects."""
    dynamic_shapes: Any = None
    made_up: str = ""
    """Why the inputs prove nothing, if they are not real."""

    def with_calls(self, given: list[Call], made_up: str = "") -> "ExportedModel":
        slots = slots_of_graph(self.exported)
        calls = [laid_out(call, slots) for call in given]
        return replace(self, given=given, calls=calls, made_up=made_up)

    @property
    def is_quantized(self) -> bool:
        return any(map(is_quantization, self.exported.graph.nodes))

    def arguments(self, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies of a call's inputs, as the module takes them."""
        fresh = [value.clone() if isinstance(value, Tensor) else value for value in call]
        args, kwargs = pytree.tree_unflatten(fresh, self.exported.call_spec.in_spec)
        return args, kwargs

    def run_module(
        self, prepare: Callable[[nn.Module], None] | None = None
    ) -> list[list[Any]] | None:
        """The flat outputs of each call on a fresh copy of the module, if there is one."""
        if self.module is None:
            return None
        module = private_copy(self.module)
        if prepare:
            prepare(module)
        return self.outputs_of(module)

    def outputs_of(self, module: nn.Module) -> list[list[Any]]:
        """The flat outputs of each call. It may change the module's state."""
        results = []
        for args, kwargs in map(self.arguments, self.calls):
            try:
                outputs = pytree.tree_leaves(module(*args, **kwargs))
            except Exception as error:
                raise EttapError(
                    f"The model itself fails on these inputs ({first_line(error)}). Give inputs "
                    "that it runs on in PyTorch."
                ) from error
            results.append([out.clone() if isinstance(out, Tensor) else out for out in outputs])
        return results


def first_output_only(subject: ExportedModel) -> ExportedModel:
    """The subject without its other outputs, and without the layers that only they need."""
    program = _upstream.copy_without_weights(subject.exported)
    specs, output = program.graph_signature.output_specs, program.graph.output_node()
    stop = [spec.kind for spec in specs].index(OutputKind.USER_OUTPUT) + 1
    output.args = (output.args[0][:stop],)
    del specs[stop:]
    program.module_call_graph[0].signature.out_spec = pytree.tree_structure(0)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    module = None if subject.module is None else private_copy(subject.module)
    if module is not None:
        module.register_forward_hook(lambda _, args, result: pytree.tree_leaves(result)[0])
    return replace(subject, exported=program, module=module)


def exported_model(
    model: Model,
    inputs: GivenCalls | InputFiles | None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    method: str = "forward",
) -> ExportedModel:
    loaded = open_model(model, method)
    module, made_up = None, ""
    if isinstance(loaded, nn.Module):
        if inputs is None and not kwargs:
            raise EttapError("A module cannot be exported without inputs. Pass a tuple: `(x,)`.")
        if isinstance(inputs, InputFiles):
            module, first = loaded, inputs.example_for(loaded, kwargs or {})
        else:
            module, first = loaded, calls_in(() if inputs is None else inputs)[0]
        exported = export(module, *for_export(module, first, kwargs or {}), dynamic_shapes)
    else:
        exported = loaded
        if inputs is None and not kwargs:
            made_up = "" if exported.example_inputs else _MADE_UP
            inputs, kwargs = exported.example_inputs or (made_up_inputs(exported), {})
    NODES.check(len(exported.graph.nodes), "The exported graph")
    _refuse_training(exported)
    subject = ExportedModel(exported, module, [], [], dynamic_shapes)
    return subject.with_calls(calls_for(exported, inputs, kwargs), made_up)


def calls_for(
    program: ExportedProgram, inputs: Any, kwargs: Mapping[str, Any] | None
) -> list[Call]:
    if isinstance(inputs, InputFiles):
        return inputs.first_calls(program, kwargs)
    return for_program(program, () if inputs is None else inputs, kwargs)


def open_model(model: Model, method: str = "forward") -> nn.Module | ExportedProgram:
    """A program, or a private copy of a module whose `forward` is `method`."""
    if isinstance(model, Mapping):
        if method not in model:
            raise EttapError(f"No method {method!r}. Pass method= with one of: {', '.join(model)}.")
        return open_model(model[method])
    if isinstance(model, nn.Module):
        module = private_copy(model)
        if method != "forward":
            if not callable(getattr(module, method, None)):
                raise EttapError(f"The module has no method {method!r}. Check method=.")
            module.forward = getattr(module, method)
        return module
    if isinstance(model, str | os.PathLike):
        return load_pt2(model)
    if not isinstance(model, ExportedProgram):
        raise EttapError(
            f"Cannot diagnose a {type(model).__name__}. Give an nn.Module, an ExportedProgram or "
            "the path of a .pt2; for a program that is lowered already, use ettap.analyze."
        )
    return model


def buffer_addresses(model: Model, method: str = "forward") -> dict[str, int]:
    """Where each buffer of the user's model is in memory, by name. A file does not say."""
    if isinstance(model, Mapping):
        return buffer_addresses(model[method])
    buffers: Mapping[str, Any] = {}
    if isinstance(model, nn.Module):
        buffers = dict(model.named_buffers(remove_duplicate=False))
    elif isinstance(model, ExportedProgram):
        buffers = dict(model.named_buffers())
    return {name: x.data_ptr() for name, x in buffers.items() if type(x) is Tensor and x.numel()}


def reference_program(
    reference: Model,
    arguments: tuple[Sequence[Any], dict[str, Any]],
    dynamic_shapes: Any = None,
    method: str = "forward",
) -> ExportedProgram:
    """The float model as a graph. The model under test may be its half-precision form."""
    opened = open_model(reference, method)
    if not isinstance(opened, nn.Module):
        return opened
    dtype = next((p.dtype for p in opened.parameters() if p.is_floating_point()), None)

    def widened(x: Tensor) -> Tensor:
        return x.to(dtype) if dtype and x.is_floating_point() and x.itemsize == 2 else x

    args, kwargs = pytree.tree_map_only(Tensor, widened, arguments)
    return export(opened, args, kwargs, dynamic_shapes)


def load_pt2(path: StrPath) -> ExportedProgram:
    """A .pt2 may hold pickles, so it must be trusted."""
    import torchao.quantization.pt2e.quantize_pt2e  # noqa: F401  Registers the quantized operators.

    try:
        with existing(path, "model", kinds=["exported"]).open("rb") as file:
            return torch.export.load(file)
    except EttapError:
        raise
    except Exception as error:
        raise EttapError(
            f"{str(path)!r} cannot be read as an exported program ({first_line(error)}). Give a "
            "whole .pt2 that torch.export.save wrote, with this version of torch or an older one."
        ) from error


def private_copy(module: nn.Module) -> nn.Module:
    """Running or exporting a module may change its state. The parameters are shared."""
    try:
        return copy.deepcopy(
            module, {id(w): w for w in module.parameters()} | derived_weights(module)
        )
    except Exception as error:
        raise EttapError(
            f"The module cannot be copied ({first_line(error)}), and ettap never runs yours. "
            "Export it with torch.export.export, and pass the result."
        ) from error


def derived_weights(module: nn.Module) -> dict[int, Any]:
    """For `deepcopy`, which refuses what `weight_norm` and pruning compute from parameters."""
    held = (value for each in module.modules() for value in vars(each).values())
    return {id(x): x.detach() for x in held if isinstance(x, Tensor) and not x.is_leaf}


def export(
    module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    def dense(tensor: Tensor) -> Tensor:
        """The runtime knows two layouts. One tensor given twice must not become one input."""
        last = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
        # With one channel a tensor has both layouts, and its strides still decide the program's.
        keep = last and tensor.dim_order() != (0, 1, 2, 3)
        return tensor.detach().clone(
            memory_format=torch.channels_last if keep else torch.contiguous_format
        )

    args, kwargs = pytree.tree_map_only(Tensor, dense, (tuple(args), kwargs))
    try:
        return torch.export.export(
            private_copy(module), tuple(args), kwargs, dynamic_shapes=dynamic_shapes
        )
    except Exception as error:
        raise EttapError(
            f"The model does not export with these inputs ({first_line(error)}). Check their "
            "number, shapes and dtypes, and make torch.export.export(model, inputs) work first."
        ) from error


def _refuse_training(exported: ExportedProgram) -> None:
    for node in filter(is_call, exported.graph.nodes):
        given = dict(zip(_upstream.argument_names(node.target), node.args, strict=False))
        drops = "dropout" in op_name(node) and given.get("train") and given.get("p")
        learns = (
            "batch_norm" in op_name(node) and given.get("training") and given.get("running_mean")
        )
        if drops or learns:
            raise EttapError(
                f"The model is in training mode: {op_name(node)} in {module_of(node) or 'forward'} "
                "would act as it does in training. Call model.eval() first, before any export."
            )


def made_up_inputs(exported: ExportedProgram) -> tuple[Any, ...]:
    """Normal floats; integers are 0 or 1, which suits indices, token ids and masks alike."""
    random = torch.Generator().manual_seed(0)

    def make(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _upstream.example_of(value)
        shape = [_upstream.example_of(size) for size in value.shape]
        if value.is_floating_point() or value.is_complex():
            data = torch.randn(shape, generator=random)
        else:
            data = torch.randint(2, shape, generator=random)
        return in_layout(data.to(value.dtype), value.dim_order())

    nodes = exported.graph.find_nodes(op="placeholder")
    specs = exported.graph_signature.input_specs
    return tuple(
        make(node.meta.get("val", getattr(spec.arg, "value", None)))
        for node, spec in zip(nodes, specs, strict=True)
        if spec.kind == InputKind.USER_INPUT
    )
