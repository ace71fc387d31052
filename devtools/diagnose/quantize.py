"""`quantize=`: quantize a float model with torchao before it is diagnosed."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from ettap._upstream import pytree
from ettap.backends import Backend
from ettap.devtools.diagnose.subject import Subject, export
from ettap.devtools.record.inputs import Call, flat_calls, slots_of_graph
from ettap.errors import EttapError, first_line

_GROUP_SIZE = 32


def recipe_named(name: str, backend: Backend) -> str:
    words = set(str(name).lower().replace("-", "_").split("_"))
    recipe = "dynamic_int8" if words in ({"dynamic"}, {"dynamic", "int8"}) else str(name).lower()
    if recipe not in backend.quantizers:
        offered = ", ".join(backend.quantizers) or "none"
        raise EttapError(
            f"Unknown quantize={name!r} for {backend.title}, which offers: {offered}. Or quantize "
            "the model yourself with PT2E, and pass the float model as reference=."
        )
    return recipe


def quantized(
    subject: Subject, recipe: str, backend: Backend, calibration: Sequence[object] | None
) -> Subject:
    """The subject with its model quantized. Without `calibration`, its own inputs calibrate."""
    if subject.is_quantized:
        raise EttapError("This model is quantized already. Leave out quantize=.")
    samples = subject.calls
    if calibration is not None:
        batches = [calibration] if isinstance(calibration, tuple) else calibration
        tuples = [batch if isinstance(batch, tuple) else (batch,) for batch in batches]
        samples = flat_calls(tuples, slots_of_graph(subject.exported))
    try:
        if (
            recipe == "8da4w"
            and subject.module is not None
            and any(map(_has_groups, subject.module.modules()))
        ):
            module = _in_groups(subject.module)
        else:
            module = _with_pt2e(subject, backend, recipe, samples)
    except Exception as error:
        raise EttapError(
            f"torchao could not quantize the model as {recipe} ({first_line(error)}). Quantize it "
            "yourself, and pass the float model as reference=."
        ) from error
    shapes = subject.dynamic_shapes or _dynamic_dims(subject)
    exported = export(module, *subject.arguments(subject.calls[0]), shapes)
    result = replace(subject, exported=exported, module=None)
    if not result.is_quantized:
        raise EttapError(f"{recipe} quantizes no layer of this model. Choose another recipe.")
    return result


def _with_pt2e(
    subject: Subject, backend: Backend, recipe: str, samples: Sequence[Call]
) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    # Calibration runs the module, and so would update the user's own buffers.
    prepared = prepare_pt2e(copy.deepcopy(subject.exported.module()), backend.quantizers[recipe]())
    buffers = dict(subject.exported.named_buffers())
    for args, kwargs in map(subject.arguments, samples):
        prepared(*args, **kwargs)
    for name, buffer in prepared.named_buffers():
        if name in buffers:
            buffer.copy_(buffers[name])
    converted: nn.Module = convert_pt2e(prepared, fold_quantize=backend.fold_quantize)
    return converted


def _has_groups(layer: nn.Module, name: str = "") -> bool:
    return isinstance(layer, nn.Linear) and layer.in_features % _GROUP_SIZE == 0


def _in_groups(module: nn.Module) -> nn.Module:
    """Dynamic int8 activations, and int4 weights with a scale for each group of inputs."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    module = copy.deepcopy(module)
    config = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4,  # type: ignore[attr-defined]
        weight_granularity=PerGroup(_GROUP_SIZE),
    )
    quantize_(module, config, _has_groups)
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
