"""`recipe=`: an `ExportRecipe` is run as its users run it, and captured."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ettap.errors import EttapError, first_line
from ettap.etrecord.arguments import Signature, calls_in, for_export, is_by_method
from ettap.model.batches import streamed
from ettap.model.exported import exported_model, open_model
from ettap.model.input_files import InputFiles
from ettap.recording.recording import Capture, capture


def by_recipe(model: Any, inputs: Any, options: Mapping[str, Any]) -> tuple[Capture, Any]:
    """Also returns the options that are left."""
    from executorch.export import ExportRecipe, export

    left: Any = dict(options)
    recipe, shapes, samples = (
        left.pop(k, None) for k in ("recipe", "dynamic_shapes", "calibration")
    )
    if not isinstance(recipe, ExportRecipe):
        raise EttapError(f"recipe= is an executorch.export.ExportRecipe; got {recipe!r}.")
    if is_by_method(inputs):
        models = {name: open_model(model, name) for name in inputs}
        given = {name: (samples or {}).get(name, inputs[name]) for name in inputs}
    else:
        name = options.get("method") or "forward"
        models, given = (
            {name: open_model(model, name)},
            {name: inputs if samples is None else samples},
        )
        shapes = shapes and {name: shapes}
    examples = {name: _positional(models[name], given[name]) for name in models}
    with torch.random.fork_rng(devices=[]), capture() as captured:
        try:
            export(models, examples, recipe, dynamic_shapes=shapes)
        except Exception as error:
            if not captured.programs:
                raise EttapError(
                    f"The recipe fails before it lowers anything ({first_line(error)}). Make "
                    "executorch.export.export work with it first."
                ) from error
    return captured, left


def _positional(model: Any, inputs: Any) -> list[tuple[Any, ...]]:
    """A recipe takes no keyword inputs."""
    if isinstance(inputs, InputFiles):
        subject = exported_model(model, inputs)
        pieces = streamed(Signature.of(subject.exported), inputs)
        return [(*args, *kw.values()) for args, kw in (subject.arguments(p.call) for p in pieces)]
    if inputs is None:
        with contextlib.suppress(AttributeError, TypeError):
            return [model.example_inputs[0]]
        raise EttapError("A recipe needs inputs. Pass a tuple: `(x,)`.")
    if isinstance(inputs, list):
        inputs = [(call,) if isinstance(call, torch.Tensor) else call for call in inputs]
    calls = calls_in(inputs)
    pairs = (
        for_export(model, call, {}) if isinstance(model, nn.Module) else (call, {})
        for call in calls
    )
    return [(*args, *kwargs.values()) for args, kwargs in pairs]
