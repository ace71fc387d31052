"""Files and folders of inputs, as the calls of a model. One file is in memory at a time."""

import contextlib
import glob
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap._files import StrPath, existing
from ettap._limits import CALLS
from ettap._upstream import pytree
from ettap.errors import EttapError
from ettap.etrecord.arguments import TOKENIZERS_EXTRAS, Given, Signature, calls_in, takes_dict
from ettap.etrecord.inputs import Call, Slot, fits, flat_calls
from ettap.model.batches import Piece, pieces_of
from ettap.model.input_values import RAW, SUFFIXES, Undecoded, converted, read_file
from ettap.passes.graph.nodes import mutates_buffers
from ettap.report.words import some_of

MOST_TAPPED = 16
"""Of more calls than this, `diagnosis/screening.py` picks some."""


@dataclass(frozen=True)
class _Taker:
    """What must be known of a model to tell which value is for which input."""

    names: list[str]
    needed: int
    """How many values a call has at least."""
    flat_names: list[str]
    module: nn.Module | None = None
    takes_one_dict: bool = False

    @staticmethod
    def of_a_module(module: nn.Module, given: int) -> "_Taker":
        parameters = inspect.signature(module.forward).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        needed = sum(p.default is p.empty for p in named)
        return _Taker([p.name for p in named], needed - given, [], module)

    @staticmethod
    def of(signature: Signature, given: int) -> "_Taker":
        names, structure = [slot.name for slot in signature.slots], signature.structure
        is_a_dict = len(structure) == 1 and isinstance(structure[0], Mapping)
        return _Taker(signature.names, len(names) - given, names, None, is_a_dict)

    def call(self, content: Any) -> Given:
        if not isinstance(content, Mapping):
            return tuple(content) if isinstance(content, tuple | list) else (content,)
        numbered = [f"arr_{index}" for index in range(len(content))]
        for keys in (self.names[: len(content)], self.flat_names, numbered):
            if set(keys) == set(content):
                return tuple(content[key] for key in keys)
        is_foreign = content.keys().isdisjoint(self.names)
        if self.takes_one_dict or (
            is_foreign and self.module and takes_dict(self.module, content, {})
        ):
            return content
        if len(content) == 1:
            return tuple(content.values())
        if not is_foreign and content.keys() <= {*self.names, *TOKENIZERS_EXTRAS}:
            return content
        if "input_ids" in content and self.module:
            return content
        raise EttapError(
            f"It holds {', '.join(map(str, list(content)[:8]))}, but the model's inputs are "
            f"{', '.join(self.names)}. Save the tensors under those names, or as a tuple."
        )


class InputFiles:
    """What `--inputs`, `--samples` or `--calibration` name.

    A file holds one call, a list of calls, or one input. Files of one input go by their names if
    those have the inputs' names in them, and otherwise by the order in which they were given.

    Attributes:
        notes: How the values that were read so far have been converted.
        is_screened: Whether a diagnosis may tap only some of the calls, and just run the others.
    """

    def __init__(self, paths: Sequence[StrPath], example: Any = None) -> None:
        """`example` are inputs that a module is known to take."""
        self.notes: dict[str, None] = {}
        self.is_screened = False
        self._example = example
        self._kwargs: Mapping[str, Any] = {}
        self._has_a_folder = any(Path(path).is_dir() for path in paths)
        self._files = [pair for path in map(Path, paths) for pair in self._listed(path)]
        """Each with its name: in a folder, the path below that."""

    def _listed(self, path: Path) -> list[tuple[Path, str]]:
        if not path.is_dir():
            return [(existing(path, "inputs file"), path.name)]
        names = sorted(glob.glob("**", root_dir=path, recursive=True), key=_in_natural_order)
        names = [name for name in names if not (path / name).is_dir() and "__MACOSX" not in name]
        if not (found := [name for name in names if Path(name).suffix.lower() in SUFFIXES]):
            raise EttapError(f"{str(path)!r} holds no file of these: {', '.join(SUFFIXES)}.")
        if others := sorted({*names} - {*found}):
            self._tell(f"In {path}, these are no inputs files: {some_of(others)}.")
        return [(path / name, name) for name in found]

    def _tell(self, note: str) -> None:
        self.notes[note] = None

    def example_for(self, module: nn.Module, kwargs: Mapping[str, Any]) -> Given:
        """The first call, to export the module with."""
        name, call = next(self._given(_Taker.of_a_module(module, len(kwargs))))
        values, structure = pytree.tree_flatten(dict(call) if isinstance(call, Mapping) else call)
        known = calls_in(self._example)[0] if self._example is not None else ()
        if isinstance(known, Mapping):
            keys = call if isinstance(call, Mapping) else _Taker.of_a_module(module, 0).names
            known = tuple(known[key] for key in keys if key in known)
        if len(likes := pytree.tree_leaves(known)) != len(values):
            floats = (p.dtype for p in module.parameters() if p.is_floating_point())
            dtype = next(floats, torch.float32)
            likes = [_narrowed(value, dtype) for value in values]
        with _naming(name):
            slots = (_slot_like(like, index) for index, like in enumerate(likes))
            fitted = [
                converted(x, slot, lambda _: None) for x, slot in zip(values, slots, strict=True)
            ]
        example: Given = pytree.tree_unflatten(fitted, structure)
        return example

    def screens(self, program: ExportedProgram) -> bool:
        """The calls of a model with state are one sequence."""
        return self.is_screened and not mutates_buffers(program)

    def first_calls(
        self, program: ExportedProgram, kwargs: Mapping[str, Any] | None = None
    ) -> list[Call]:
        """All of them, unless they are screened."""
        is_screened = self.screens(program)
        self._kwargs = kwargs or {}
        pieces = self.pieces(Signature.of(program))
        found = list(itertools.islice(pieces, (MOST_TAPPED if is_screened else CALLS.most) + 1))
        CALLS.check(len(found), "`inputs`")
        if self._has_a_folder and 1 < len(found) <= MOST_TAPPED:
            self._tell(f"The calls, counted from 0, are {', '.join(name for name, _ in found)}.")
        return [piece.call for _, piece in found]

    def pieces(self, signature: Signature, *, pads: bool = False) -> Iterator[tuple[str, Piece]]:
        """Each call with its name. A batch is cut if it is several whole ones, or with `pads`."""
        slots, kwargs = signature.slots, self._kwargs
        for name, call in self._given(_Taker.of(signature, len(kwargs))):
            with _naming(name):
                flat = pytree.tree_leaves(signature.ordered(call, kwargs))
                if len(flat) == len(slots):
                    flat = [converted(x, s, self._tell) for x, s in zip(flat, slots, strict=True)]
                if len(flat) == len(slots) and all(map(fits, flat, slots)):
                    found = [Piece(flat_calls(tuple(flat), slots)[0])]
                else:
                    found = list(pieces_of(signature, tuple(flat), {}))
                    is_padded = found[-1].rows not in (None, found[-1]._replace(rows=None).samples)
                    is_one = any(isinstance(x, Undecoded) for x in pytree.tree_leaves(call))
                    if is_padded and not (pads or self._has_a_folder or is_one):
                        flat_calls(tuple(flat), slots)  # It says what does not fit.
            for index, piece in enumerate(found):
                yield f"{name}[{index}]" if found[1:] else name, piece

    def _given(self, taker: _Taker) -> Iterator[tuple[str, Given]]:
        if groups := self._by_input(taker):
            for group in groups:
                name = " + ".join(own for _, own in group.values())
                content = {key: read_file(file) for key, (file, _) in group.items()}
                with _naming(name):
                    yield name, taker.call(content)
            return

        def is_a_call(item: Any) -> bool:
            is_whole = 0 < taker.needed <= len(pytree.tree_leaves(item))
            return isinstance(item, tuple | Mapping) or is_whole

        for file, name in self._files:
            content = read_file(file)
            are_calls = isinstance(content, list) and content and all(map(is_a_call, content))
            for index, item in enumerate(content if are_calls else [content]):
                with _naming(own := f"{name}[{index}]" if are_calls and content[1:] else name):
                    yield own, taker.call(item)

    def _by_input(self, taker: _Taker) -> list[dict[str, tuple[Path, str]]]:
        """The files of each call, by input. There are none if each file has whole calls."""
        files = self._files
        if len(files) == 1 or not isinstance(read_file(files[0][0]), Tensor | Undecoded):
            return []
        groups: dict[tuple[Any, ...], dict[str, tuple[Path, str]]] = {}
        wanted = sorted({*taker.names, *TOKENIZERS_EXTRAS}, key=len, reverse=True)
        for file, name in files:
            stem = name.removesuffix(file.suffix)
            if found := next(filter(None, (_find(each, stem) for each in wanted)), None):
                rest = str(file).removesuffix(name), stem[: found.start()], stem[found.end() :]
                key = next(each for each in wanted if _find(each, stem))
                groups.setdefault(rest, {})[key] = file, name
        sizes = set(map(len, groups.values()))
        if len(sizes) == 1 and min(sizes) > 1 and min(sizes) * len(groups) == len(files):
            return list(groups.values())
        if taker.needed <= 1:
            return []
        is_numbered = all(file.suffix.lower() in RAW for file, _ in files)
        if (self._has_a_folder and not is_numbered) or len(files) % taker.needed:
            raise EttapError(
                f"The model takes {taker.needed} inputs, and the names of these files do not tell "
                f"which is which in each call: {some_of([name for _, name in files])}. Name them "
                f"after {', '.join(taker.names)}, as in {taker.names[0]}_0.npy; or give each with "
                "a flag of its own, in the model's order."
            )
        keys = [f"arr_{index}" for index in range(taker.needed)]
        return [
            dict(zip(keys, files[start : start + len(keys)], strict=True))
            for start in range(0, len(files), len(keys))
        ]


def _find(name: str, stem: str) -> re.Match[str] | None:
    """An input's name as a word of a file's. A .pte has only numbers for names."""
    words = r"[ _-]?".join(map(re.escape, name.split("_")))
    return (
        None if name.isdigit() else re.search(rf"(?<![a-z]){words}(?![a-z])", stem, re.IGNORECASE)
    )


def _in_natural_order(name: str) -> list[Any]:
    """2 comes before 10, since the calls of a model with state are a sequence."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except EttapError as error:
        raise EttapError(str(error) if name in str(error) else f"{name}: {error}") from error


def _narrowed(value: Any, dtype: torch.dtype) -> Any:
    """NumPy's float64 is seldom meant."""
    return value.to(dtype) if getattr(value, "dtype", None) == torch.float64 else value


def _slot_like(value: Any, index: int) -> Slot | None:
    if not isinstance(value, Tensor):
        return None
    sizes = tuple(range(size, size + 1) for size in value.shape)
    return Slot(str(index), value.dtype, sizes, tuple(value.dim_order()))
