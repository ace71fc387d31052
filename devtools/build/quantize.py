"""`quantize=`: quantize a float model with torchao before it is diagnosed."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ettap._upstream import pytree
from ettap.backends import Backend
from ettap.devtools.build.arguments import for_program
from ettap.devtools.build.model import Subject, export, private_copy
from ettap.devtools.record.inputs import Call, slots_of_graph
from ettap.errors import EttapError, first_line
from ettap.passes.graph.nodes import is_call, module_of
from ettap.passes.selectors import Selector


@dataclass(frozen=True)
class Recipe:
    name: str
    quantizer: Callable[[], Any]
    fold_quantize: bool
    calibration: Sequence[object] | None = None
    """The default is the subject's own inputs."""
    keep_float: Selector | None = None
    group_size: int | None = None

    @staticmethod
    def of(choice: Any, backend: Backend, calibration: Sequence[object] | None = None) -> "Recipe":
        """From the name of one of the backend's recipes, or from a PT2E quantizer."""
        if hasattr(choice, "annotate"):
            return Recipe(type(choice).__name__, lambda: choice, backend.fold_quantize, calibration)
        words = set(str(choice).lower().replace("-", "_").split("_"))
        is_dynamic = words in ({"dynamic"}, {"dynamic", "int8"})
        name = "dynamic_int8" if is_dynamic else str(choice).lower()
        if name not in backend.quantizers:
            offered = ", ".join(backend.quantizers) or "none"
            raise EttapError(
                f"Unknown quantize={choice!r} for {backend.title}, which offers: {offered}. Or "
                "pass a PT2E quantizer of your own."
            )
        quantizer, group_size = backend.quantizers[name], backend.group_sizes.get(name)
        return Recipe(name, quantizer, backend.fold_quantize, calibration, None, group_size)

    def is_by_groups(self, subject: Subject) -> bool:
        """Whether it replaces a module's weights, where the others rewrite its graph."""
        modules = subject.module.modules() if subject.module is not None else ()
        return any(map(self.has_groups, modules))

    def has_groups(self, layer: nn.Module) -> bool:
        size = self.group_size
        return size is not None and isinstance(layer, nn.Linear) and layer.in_features % size == 0


def quantized(subject: Subject, recipe: Recipe) -> Subject:
    """The subject with its model quantized."""
    calibration = recipe.calibration
    if subject.is_quantized:
        raise EttapError("This model is quantized already. Leave out quantize=.")
    samples = subject.calls
    if calibration is not None:
        batches = [calibration] if isinstance(calibration, tuple | Mapping) else calibration
        samples = for_program(subject.exported, [_as_call(each, subject) for each in batches])
    try:
        if subject.module is not None and recipe.is_by_groups(subject):
            module = _in_groups(subject.module, recipe, modules_in(recipe.keep_float, subject))
        else:
            module = _with_pt2e(subject, recipe, samples)
    except Exception as error:
        raise EttapError(
            f"torchao could not quantize the model as {recipe.name} ({first_line(error)}). "
            "Quantize it yourself, and pass the float model as reference=."
        ) from error
    shapes = subject.dynamic_shapes or _dynamic_dims(subject)
    exported = export(module, *subject.arguments(subject.calls[0]), shapes)
    result = replace(subject, exported=exported, module=None)
    if not result.is_quantized and recipe.keep_float is None:
        raise EttapError(f"{recipe.name} quantizes no layer of this model. Choose another recipe.")
    return result


def _as_call(batch: Any, subject: Subject) -> Any:
    """A batch may be the model's one input, and that may be a dict."""
    args, kwargs = subject.arguments(subject.calls[0])
    takes_a_dict = len(args) == 1 and isinstance(args[0], Mapping) and not kwargs
    is_call = isinstance(batch, tuple) or (isinstance(batch, Mapping) and not takes_a_dict)
    return batch if is_call else (batch,)


def _with_pt2e(subject: Subject, recipe: Recipe, samples: Sequence[Call]) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from ettap.passes.excluding_quantizer import ExcludingQuantizer

    quantizer = recipe.quantizer()
    if recipe.keep_float:
        quantizer = ExcludingQuantizer(quantizer, recipe.keep_float)
    # Calibration runs the module, and so would update the user's own buffers.
    prepared = prepare_pt2e(copy.deepcopy(subject.exported.module()), quantizer)
    buffers = dict(subject.exported.named_buffers())
    for args, kwargs in map(subject.arguments, samples):
        prepared(*args, **kwargs)
    for name, buffer in prepared.named_buffers():
        if name in buffers:
            buffer.copy_(buffers[name])
    converted: nn.Module = convert_pt2e(prepared, fold_quantize=recipe.fold_quantize)
    return converted


def modules_in(selector: Selector | None, subject: Subject) -> set[str]:
    operators = list(filter(is_call, subject.exported.graph.nodes))
    return set(map(module_of, selector.select(operators).nodes)) if selector else set()


def _in_groups(module: nn.Module, recipe: Recipe, left_out: set[str]) -> nn.Module:
    """Dynamic int8 activations, and int4 weights with a scale for each group of inputs."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    module = private_copy(module)  # torchao replaces weights, and never writes to them.
    config = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4,  # type: ignore[attr-defined]
        weight_granularity=PerGroup(recipe.group_size or 0),
    )
    quantize_(module, config, lambda layer, name: recipe.has_groups(layer) and name not in left_out)
    return module


def _dynamic_dims(subject: Subject) -> object:
    """The dynamic sizes of an exported program, in the form that exporting it again takes."""
    slots = slots_of_graph(subject.exported)
    if all(len(size) == 1 for slot in slots for size in slot.sizes):
        return None

    def dim(size: range) -> object:
        bound = size.stop - 1 if size.stop < 2**31 else None
        return torch.export.Dim.DYNAMIC(max=bound) if len(size) > 1 else None

    dims = [dict(enumerate(map(dim, slot.sizes))) if slot.dtype else None for slot in slots]
    args, kwargs = pytree.tree_unflatten(dims, subject.exported.call_spec.in_spec)
    return (*args, *kwargs.values())
