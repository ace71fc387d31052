"""Models and inputs, as the command line names them."""

import importlib
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap._files import existing
from ettap.devtools.diagnose.subject import load_pt2
from ettap.devtools.record.inputs import slots_of_graph
from ettap.errors import EttapError, first_line

Loaded = nn.Module | ExportedProgram

_SUFFIXES = (".pt", ".pth", ".npy", ".npz", ".safetensors")


def load_model(name: str) -> tuple[Loaded, Any]:
    """A .pt2, or `package.module:factory`. Also returns the factory's inputs, if it gives any."""
    module_name, _, factory = name.rpartition(":")
    if os.path.exists(name) or not module_name or not factory.isidentifier():
        return load_pt2(name), None
    folder = os.getcwd()
    if module_name.endswith(".py"):
        file = existing(module_name, "factory's file").resolve()
        folder, module_name = str(file.parent), file.stem
    sys.path.insert(0, folder)
    try:
        made = getattr(importlib.import_module(module_name), factory)()
    except (Exception, SystemExit) as error:
        raise EttapError(
            f"The factory {name!r} failed ({first_line(error)}). It must be a function without "
            "arguments, in a module that can be imported from here."
        ) from error
    model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, Loaded):
        raise EttapError(
            f"The factory {name!r} returned {type(model).__name__}. Return (model, inputs), or "
            "an nn.Module or ExportedProgram alone."
        )
    return model, (inputs,) if isinstance(inputs, Tensor) else inputs


def load_calls(paths: Sequence[Path], model: Loaded) -> list[tuple[Any, ...]]:
    """Each file holds one call, or a list of them; or else each holds one input, in order."""
    names, required = _input_names(model)
    contents = [_read(path) for path in paths]
    if required > 1 and len(paths) % required == 0 and all(isinstance(c, Tensor) for c in contents):
        return [tuple(contents[i : i + required]) for i in range(0, len(paths), required)]
    calls = []
    for path, content in zip(paths, contents, strict=True):
        if (
            isinstance(content, list)
            and content
            and (required == 1 or all(isinstance(c, tuple | Mapping) for c in content))
        ):
            calls += [_as_call(item, names, path) for item in content]
        else:
            calls.append(_as_call(content, names, path))
    return calls


def _input_names(model: Loaded) -> tuple[list[str], int]:
    """The names of the model's inputs, and how many of them it needs."""
    if isinstance(model, ExportedProgram):
        names = [slot.name for slot in slots_of_graph(model)]
        return names, len(names)
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [p.name for p in named], sum(p.default is p.empty for p in named)


def _as_call(content: Any, names: list[str], path: Path) -> tuple[Any, ...]:
    if not isinstance(content, Mapping):
        return tuple(content) if isinstance(content, tuple | list) else (content,)
    for keys in (names[: len(content)], [f"arr_{index}" for index in range(len(content))]):
        if set(keys) == set(content):
            return tuple(content[key] for key in keys)
    if len(content) == 1:
        return tuple(content.values())
    raise EttapError(
        f"{str(path)!r} holds {', '.join(map(str, list(content)[:8]))}, but the model's inputs "
        f"are {', '.join(names)}. Save the tensors under those names."
    )


def _read(path: Path) -> Any:
    file, suffix = existing(path, "inputs file"), path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise EttapError(f"{str(path)!r} is no inputs file. Give one of: {', '.join(_SUFFIXES)}.")
    try:
        if suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        if suffix in (".pt", ".pth"):
            return torch.load(file, weights_only=True, map_location="cpu")
        loaded = numpy.load(file, allow_pickle=False)
        if isinstance(loaded, numpy.ndarray):
            return _from_numpy(loaded)
        with loaded:
            return {name: _from_numpy(array) for name, array in loaded.items()}
    except Exception as error:
        raise EttapError(
            f"{str(path)!r} cannot be read as a {suffix} file of tensors. It may be cut short, "
            "or hold Python objects, which are not loaded because they can run code. Save plain "
            "tensors again."
        ) from error


def _from_numpy(array: Any) -> Tensor:
    """Fortran order and byte order are how NumPy stored the array, and no wish of the user's."""
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
