"""A fix as stored data: what to change in which lowering."""

import json
from dataclasses import dataclass, field
from typing import Literal

import pydantic

from ettap._files import StrPath, existing, write_text
from ettap._limits import REPORT_FILE
from ettap.errors import EttapError

FORMAT, FORMAT_VERSION = "ettap-fix", 3
"""Version 2 lacks a mix's `recipe`. Version 1 lacks `program` and `compression` too."""
# A misspelt key in a file that was edited by hand must not pass for an empty change.
_strict = pydantic.with_config(pydantic.ConfigDict(extra="forbid"))


@_strict
@dataclass(frozen=True)
class Place:
    """The nodes of an edge graph that have all the properties given."""

    module: str | None = None
    op: str | None = None
    node: str | None = None

    def __post_init__(self) -> None:
        if not (self.module or self.op or self.node):
            raise ValueError("a place needs a module, an op or a node")


@_strict
@dataclass(frozen=True)
class Change:
    """A change to the partitioners of one method."""

    off: tuple[Place, ...] = ()
    fp32: tuple[Place, ...] = ()
    without_passes: tuple[str, ...] = ()
    cpu_only: bool = False
    compression: Literal["per_block", "int8", "none"] | None = None
    uncompressed: tuple[Place, ...] = ()

    @property
    def is_only_compression(self) -> bool:
        return self == Change(compression=self.compression)


@_strict
@dataclass(frozen=True)
class MethodFix:
    """One method's change, and what it was made for."""

    graph: str
    """A digest of the edge graph's structure. Weights and scales do not enter it."""
    partitioners: tuple[str, ...]
    """Their classes, as far as the lowering had come."""
    change: Change


@_strict
@dataclass(frozen=True)
class Recipe:
    """Changes to how all layers are quantized."""

    per_channel: bool = False
    """A scale for each channel of a weight, in place of one for the whole."""
    observer: Literal["minmax", "histogram"] | None = None
    """What finds the ranges of activations."""
    group_size: int | None = None
    """For weights whose scales are of larger groups."""


@_strict
@dataclass(frozen=True)
class Mix:
    """Where a model is quantized otherwise than its quantizer would."""

    in_float: tuple[Place, ...] = ()
    finer: tuple[Place, ...] = ()
    """With dynamic or 16-bit activations; or, in place of 4-bit weights, with 8-bit ones."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    recipe: Recipe = Recipe()


@_strict
@dataclass(frozen=True)
class MixFix:
    """A mix of precisions, and the model that it was made for."""

    model: str
    """A digest of what is quantized: of its graph for PT2E, and else of these layers' shapes."""
    backend: str
    mix: Mix


@_strict
@dataclass(frozen=True)
class FixFile:
    """All that `ettap apply` needs of a fix."""

    verified: bool
    lowering: int
    """Counted from 1, in the order in which the command's lowerings reach a partitioner."""
    methods: dict[str, MethodFix]
    mixes: tuple[MixFix, ...] = ()
    program: str = ""
    """A digest of the program that was verified. `apply` vouches for no other."""

    def save(self, path: StrPath) -> None:
        data = pydantic.TypeAdapter(FixFile).dump_python(self, mode="json", exclude_defaults=True)
        head = {"format": FORMAT, "version": FORMAT_VERSION}
        write_text(path, json.dumps(head | data, indent=2) + "\n")

    @staticmethod
    def load(path: StrPath) -> "FixFile":
        try:
            data = json.loads(existing(path, "fix", REPORT_FILE, kinds=["fix"]).read_bytes())
            if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
                raise ValueError("it is JSON of another kind")
            if (version := data.pop("version", None)) not in range(1, FORMAT_VERSION + 1):
                raise EttapError(
                    f"{str(path)!r} has format version {version!r}, and this ettap reads up to "
                    f"version {FORMAT_VERSION}. Upgrade ettap."
                )
            return pydantic.TypeAdapter(FixFile).validate_python(data)
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, pydantic.ValidationError):
                first = error.errors()[0]
                cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise EttapError(
                f"{str(path)!r} is not a whole ettap fix ({cause}). Give a file that "
                "`ettap fix --save` wrote."
            ) from error
