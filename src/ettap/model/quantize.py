"""`quantize=`: quantize a float model with torchao before it is diagnosed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ettap._upstream import pytree
from ettap.backends import Backend, backend_named
from ettap.errors import EttapError, first_line
from ettap.etrecord.arguments import Arguments, Signature
from ettap.etrecord.inputs import slots_of_graph
from ettap.model.batches import streamed
from ettap.model.exported import ExportedModel, export, private_copy
from ettap.model.schemes import Pt2eScheme, Scheme, WeightScheme
from ettap.report.fix_file import Mix


def checked_recipe(choice: Any, backend: Backend) -> Any:
    """The name of one of the backend's recipes, or a PT2E quantizer."""
    if hasattr(choice, "annotate"):
        return choice
    words = set(str(choice).lower().replace("-", "_").split("_"))
    name = "dynamic_int8" if words in ({"dynamic"}, {"dynamic", "int8"}) else str(choice).lower()
    if name not in backend.quantizers:
        offered = ", ".join(backend.quantizers) or "none"
        raise EttapError(
            f"Unknown quantize={choice!r} for {backend.title}, which offers: {offered}. Or "
            "pass a PT2E quantizer of your own."
        )
    return name


def stock_quantizer(recipe: str, backend: str = "xnnpack") -> Any:
    """The PT2E quantizer that `quantize=recipe` stands for, such as "dynamic_int8"."""
    own = backend_named(backend)
    return own.quantizers[checked_recipe(recipe, own)]()


def scheme_of(
    subject: ExportedModel, recipe: Any, backend: Backend, calibration: Any = None
) -> Scheme:
    """The default `calibration` is the subject's own inputs."""
    if subject.is_quantized:
        raise EttapError("This model is quantized already. Leave out quantize=.")

    def exported(module: nn.Module) -> ExportedProgram:
        shapes = subject.dynamic_shapes or _dynamic_dims(subject)
        return export(module, *subject.arguments(subject.calls[0]), shapes)

    is_named = isinstance(recipe, str)
    size = backend.group_sizes.get(recipe) if is_named else None
    if size and subject.module is not None and (weights := _in_groups(subject.module, size)):
        return WeightScheme(subject.module, weights, backend, exported)
    if isinstance(calibration, Iterator):
        calibration = list(calibration)

    def batches() -> Iterator[Arguments]:
        if calibration is None:
            return map(subject.arguments, subject.calls)
        pieces = streamed(Signature.of(subject.exported), calibration)
        return (subject.arguments(piece.call) for piece in pieces)

    if next(batches(), None) is None:
        raise EttapError("calibration= is empty. Give some inputs, or leave it out.")
    quantizer = backend.quantizers[recipe] if is_named else lambda: recipe
    # Arm's quantizers run passes that refuse the module in which the guards are.
    graph: Any = subject.exported.module(check_guards=False)
    return Pt2eScheme(graph, quantizer, batches, backend.fold_quantize, backend, exported)


def quantized(subject: ExportedModel, scheme: Scheme, mix: Mix | None = None) -> ExportedModel:
    try:
        result = replace(subject, exported=scheme.program(mix or Mix()), module=None)
    except EttapError:
        raise
    except Exception as error:
        raise EttapError(
            f"torchao could not quantize the model ({first_line(error)}). Quantize it yourself, "
            "and pass the float model as reference=."
        ) from error
    if not result.is_quantized and mix is None:
        raise EttapError("This recipe quantizes no layer of this model. Choose another.")
    return result


def _in_groups(module: nn.Module, size: int) -> dict[str, Any]:
    """Dynamic int8 activations, and int4 weights with a scale for each group of inputs."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    def fits(layer: nn.Module, name: str = "") -> bool:
        return isinstance(layer, nn.Linear) and layer.in_features % size == 0

    config = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(size))  # type: ignore[attr-defined]
    quantize_(module := private_copy(module), config, fits)
    return {name: layer.weight for name, layer in module.named_modules() if fits(layer)}


def _dynamic_dims(subject: ExportedModel) -> object:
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
