"""Models and inputs, as the command line names them."""

import inspect
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap._files import existing
from ettap._limits import LARGE_FILE, SMALL_FILE
from ettap._upstream import pytree
from ettap.cli.importing import load_attribute
from ettap.cli.options import is_reference_to_code
from ettap.eager.scores import READY_MADE
from ettap.errors import EttapError, first_line
from ettap.etrecord.arguments import Given, Signature, is_by_method, takes_dict
from ettap.etrecord.inputs import slots_of_graph
from ettap.model.exported import load_pt2, open_model
from ettap.options import is_calibrated
from ettap.recording.format import is_recording
from ettap.targets.raw import from_bytes

Loaded = nn.Module | ExportedProgram | Mapping[str, ExportedProgram]

_SUFFIXES = (".pt", ".pth", ".npy", ".npz", ".safetensors", ".bin", ".raw")
_MOST_FILES_TAPPED = 4
_TOKENIZERS_OWN = ("transformers.tokenization_utils_base.BatchEncoding", "tokenizers.Encoding")


class _Tokens(UserDict[str, Any]):
    """A stand-in for a tokenizer's classes, so that its saved output is read as plain data."""

    def __setstate__(self, state: Any) -> None:
        self.data = state.get("data", {}) if isinstance(state, dict) else {}


def load_model(name: str) -> tuple[Loaded, Any, dict[str, Any]]:
    """A .pt2, or `package.module:factory`; with the factory's inputs and options, if it has any."""
    if not is_reference_to_code(name):
        return load_pt2(name), None, {}
    try:
        made = load_attribute(name)()
    except EttapError:
        raise
    except (Exception, SystemExit) as error:
        raise EttapError(
            f"The factory {name!r} failed ({first_line(error)}). It must be a function without "
            "arguments."
        ) from error
    parts: Any = made if isinstance(made, tuple) and len(made) in (2, 3) else (made, None)
    model, inputs, options = parts[0], parts[1], parts[2] if parts[2:] else {}
    methods = list(model.values()) if isinstance(model, dict) and model else [model]
    is_model = all(isinstance(method, nn.Module | ExportedProgram) for method in methods)
    if not is_model or not isinstance(options, dict):
        raise EttapError(
            f"The factory {name!r} returned {type(model).__name__}. Return (model, inputs), with a "
            "dict of options for ettap.diagnose if you like, or the model alone."
        )
    return model, (inputs,) if isinstance(inputs, Tensor) else inputs, options


def load_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given, with what they name in place of the names."""
    readers: dict[str, Callable[[Any], Any]] = {
        "samples": Samples,
        "tap_budget": lambda mebibytes: mebibytes * 2**20,
        "evaluate": load_attribute,
        "reference": lambda other: load_model(other)[0],
        "metric": _metric,
        "device_outputs": load_outputs,
    }
    given = {flag: value for flag, value in flags.items() if value is not None}
    return given | {flag: read(given[flag]) for flag, read in readers.items() if flag in given}


def load_case(name: Any, inputs: Sequence[Path] | None, **flags: Any) -> dict[str, Any]:
    """The arguments of `diagnose` and its like. A flag that is given wins over the factory's.

    A recording stays a name, and its inputs are read later, for each of its methods.
    """
    is_loaded = isinstance(name, str) and not is_recording(name)
    model, own_inputs, options = load_model(name) if is_loaded else (name, None, {})
    given = load_flags(flags)
    method = (options | given).get("method") or "forward"
    if (paths := given.get("calibration")) and not is_recording(name):
        is_folder = any(map(Path.is_dir, paths))
        given["calibration"] = Samples(paths) if is_folder else load_calls(paths, model, method)
    if inputs and any(map(Path.is_dir, inputs)):  # Too many to tap: the rest are only scored.
        every, has = Samples(inputs), (options | given).get
        inputs = every.files[:_MOST_FILES_TAPPED]
        calibrates = has("quantize") and is_calibrated(has("quantize"))
        for use, is_wanted in (("samples", has("metric")), ("calibration", calibrates)):
            given |= {use: every} if is_wanted and has(use) is None else {}
    needs_examples = isinstance(model, nn.Module) or (options | given).keys() & {
        "quantize",
        "recipe",
    }
    calls = own_inputs if needs_examples or given.keys().isdisjoint(("prompt", "text")) else None
    if inputs:
        calls = _by_method(inputs) or partial(load_calls, inputs)
        if callable(calls) and is_loaded:
            calls = calls(model, method)
    return {"model": model, "inputs": calls, **options, **given}


def _metric(name: str) -> Any:
    if ":" not in name and name.lower() not in READY_MADE:
        raise EttapError(f"No metric {name!r}. Give {', '.join(READY_MADE)}, or file.py:function.")
    return load_attribute(name) if ":" in name else READY_MADE[name.lower()]


class Samples:
    """Files of inputs, and folders of them. One is mapped into memory at a time."""

    def __init__(self, paths: Sequence[Path]) -> None:
        def inside(folder: Path) -> list[Path]:
            files = (f for f in sorted(folder.rglob("[!.]*")) if f.suffix.lower() in _SUFFIXES[:-2])
            if not (found := list(files)):
                raise EttapError(f"{str(folder)!r} holds no {', '.join(_SUFFIXES[:-2])} file.")
            return found

        self.files = [
            f for p in paths for f in (inside(p) if p.is_dir() else [existing(p, "samples file")])
        ]

    def __iter__(self) -> Iterator[Any]:
        for content in (_read(file, mapped=True) for file in self.files):
            for item in content if isinstance(content, list) else [content]:
                is_named = isinstance(item, Mapping) and len(item) > 1 and "arr_0" not in item
                yield tuple(item.values()) if isinstance(item, Mapping) and not is_named else item


def _by_method(paths: Sequence[Path]) -> Any:
    """One .pt may hold the calls of each method, as tuples."""
    content = _read(paths[0]) if len(paths) == 1 and paths[0].suffix in (".pt", ".pth") else None
    values = content.values() if isinstance(content, dict) else [None]
    has_tuples = all(isinstance(value, tuple | list) for value in values)
    return content if has_tuples and is_by_method(content) else None


def load_calls(paths: Sequence[Path], model: Loaded, method: str = "forward") -> list[Given]:
    """Each file holds one call, or a list of them; or else each holds one input, in order."""
    model = open_model(model, method)
    required = _input_names(model)[1]
    contents = [_read(path) for path in paths]
    for index, content in enumerate(contents):
        if isinstance(content, bytes):
            contents[index] = _from_raw(content, model, index, paths[index])
    if required > 1 and len(paths) % required == 0 and all(isinstance(c, Tensor) for c in contents):
        return [tuple(contents[i : i + required]) for i in range(0, len(paths), required)]

    def is_a_call(item: Any) -> bool:
        return isinstance(item, tuple | Mapping) or 0 < required <= len(pytree.tree_leaves(item))

    calls = []
    for path, content in zip(paths, contents, strict=True):
        are_calls = isinstance(content, list) and all(is_a_call(item) for item in content)
        calls += [_as_call(item, model, path) for item in (are_calls and content) or [content]]
    return calls


def load_outputs(paths: Sequence[Path]) -> list[Any]:
    """A device's outputs. Those in one file go by the numbers in their names."""

    def in_order(content: Any) -> Any:
        if not isinstance(content, Mapping):
            return content
        return [content[key] for key in sorted(content, key=lambda key: (len(str(key)), str(key)))]

    return [in_order(_read(path)) for path in paths]


def _from_raw(data: bytes, model: Loaded, index: int, path: Path) -> Tensor:
    slots = slots_of_graph(model) if isinstance(model, ExportedProgram) else []
    slot = slots[index % len(slots)] if slots else None
    if slot is None or slot.dtype is None or any(len(size) > 1 for size in slot.sizes):
        raise EttapError(
            f"{str(path)!r} is bare bytes, which need a .pt2 with static shapes to be read. "
            "Save the input as .npy."
        )
    shape = [size.start for size in slot.sizes]
    return from_bytes(data, slot.dtype, shape, slot.dim_order, repr(str(path)))


def _input_names(model: nn.Module | ExportedProgram) -> tuple[list[str], int]:
    """The names of the model's inputs, and how many of them it needs."""
    if isinstance(model, ExportedProgram):
        signature = Signature.of(model)
        return signature.names, len(signature.slots)
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [p.name for p in named], sum(p.default is p.empty for p in named)


def _as_call(content: Any, model: nn.Module | ExportedProgram, path: Path) -> Given:
    if not isinstance(content, Mapping):
        return tuple(content) if isinstance(content, tuple | list) else (content,)
    names, slots = _input_names(model)[0], []
    if isinstance(model, ExportedProgram):
        signature = Signature.of(model)
        slots, structure = [slot.name for slot in signature.slots], signature.structure
        is_its_dict = len(structure) == 1 and isinstance(structure[0], Mapping)
    else:
        is_its_dict = content.keys().isdisjoint(names) and takes_dict(model, content, {})
    for keys in (names[: len(content)], slots, [f"arr_{index}" for index in range(len(content))]):
        if set(keys) == set(content):
            return tuple(content[key] for key in keys)
    if is_its_dict:
        return content
    if len(content) == 1:
        return tuple(content.values())
    if "input_ids" in content or content.keys() <= set(names):
        return content
    raise EttapError(
        f"{str(path)!r} holds {', '.join(map(str, list(content)[:8]))}, but the model's inputs "
        f"are {', '.join(names)}. Save the tensors under those names."
    )


def _read(path: Path, *, mapped: bool = False) -> Any:
    file, suffix = (
        existing(path, "inputs file", LARGE_FILE if mapped else SMALL_FILE),
        path.suffix.lower(),
    )
    if suffix not in _SUFFIXES:
        raise EttapError(f"{str(path)!r} is no inputs file. Give one of: {', '.join(_SUFFIXES)}.")
    try:
        if suffix in (".bin", ".raw"):
            return file.read_bytes()
        if suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        if suffix in (".pt", ".pth"):
            with torch.serialization.safe_globals([(_Tokens, name) for name in _TOKENIZERS_OWN]):
                return torch.load(file, weights_only=True, map_location="cpu", mmap=mapped)
        loaded = numpy.load(file, "c" if mapped else None, allow_pickle=False)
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
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))
