"""Models and inputs, as the command line names them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap.cli.importing import load_attribute
from ettap.cli.options import is_reference_to_code
from ettap.eager.scores import READY_MADE
from ettap.errors import EttapError, first_line
from ettap.etrecord.arguments import is_by_method
from ettap.model.exported import load_pt2
from ettap.model.input_files import InputFiles
from ettap.model.input_values import Undecoded, read_file
from ettap.recording.format import is_recording

Loaded = nn.Module | ExportedProgram | Mapping[str, ExportedProgram]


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
        "samples": InputFiles,
        "calibration": InputFiles,
        "tap_budget": lambda mebibytes: mebibytes * 2**20,
        "evaluate": _loops,
        "reference": lambda other: load_model(other)[0],
        "metric": _metric,
        "device_outputs": lambda paths: list(map(_outputs_in, paths)),
    }
    given = {flag: value for flag, value in flags.items() if value is not None and value != []}
    return given | {flag: read(given[flag]) for flag, read in readers.items() if flag in given}


def load_case(name: Any, inputs: Sequence[Path] | None, **flags: Any) -> dict[str, Any]:
    """The arguments of `diagnose` and its like. A flag that is given wins over the factory's.

    A recording stays a name. Files of inputs are read once it is known what the model takes.
    """
    is_loaded = isinstance(name, str) and not is_recording(name)
    model, calls, options = load_model(name) if is_loaded else (name, None, {})
    given = options | load_flags(flags)
    needs_examples = isinstance(model, nn.Module) or given.keys() & {"quantize", "recipe"}
    if inputs:
        calls = load_inputs(inputs, None if is_by_method(calls) else calls)
    elif not (needs_examples or given.keys().isdisjoint(("prompt", "text"))):
        calls = None
    return {"model": model, "inputs": calls, **given}


def load_inputs(paths: Sequence[Path], example: Any = None) -> Any:
    return _by_method(paths) or InputFiles(paths, example)


def _loops(names: Sequence[str]) -> Any:
    loops = tuple(map(load_attribute, names))
    return loops if loops[1:] else loops[0]


def _metric(name: str) -> Any:
    if ":" not in name and name.lower() not in READY_MADE:
        raise EttapError(f"No metric {name!r}. Give {', '.join(READY_MADE)}, or file.py:function.")
    return load_attribute(name) if ":" in name else READY_MADE[name.lower()]


def _by_method(paths: Sequence[Path]) -> Any:
    """One .pt may hold the calls of each method, as tuples."""
    is_one = len(paths) == 1 and paths[0].suffix in (".pt", ".pth") and paths[0].is_file()
    content = read_file(paths[0]) if is_one else None
    values = content.values() if isinstance(content, dict) else [None]
    has_tuples = all(isinstance(value, tuple | list) for value in values)
    return content if has_tuples and is_by_method(content) else None


def _outputs_in(path: Path) -> Any:
    """A device's. Those in one file go by the numbers in their names."""
    if isinstance(content := read_file(path), Undecoded):
        return path.read_bytes()
    if not isinstance(content, Mapping):
        return content
    return [content[key] for key in sorted(content, key=lambda key: (len(str(key)), str(key)))]
