"""What was measured, as plain data. This module imports no torch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ettap.noise import constants
from ettap.report.types import (
    Cause,
    Continuation,
    Culprit,
    Language,
    Loss,
    ModelSummary,
    OutputCheck,
    ProgramSummary,
    Row,
    Unmatched,
)

Check = Literal[
    "run",
    "untapped",
    "memory",
    "layout",
    "state",
    "passes",
    "export",
    "criteria",
    "shipped",
    "overflow",
    "quantizer",
]
_NOT_COMPARED = OutputCheck(float("nan"))


@dataclass(frozen=True)
class Measurement:
    """One value in one call, beside what its stretch gives in PyTorch on the runtime's inputs."""

    name: str
    reads: tuple[str, ...]
    """The observed values that its stretch starts from."""
    excess: float
    """Its error, as a multiple of the most that rounding explains. NaN if it was not compared."""
    loss: float
    """Its error, as a share of its signal."""
    suspect: Culprit
    """What it is reported as if it is at fault, but for the words."""
    holds: Literal["layer", "output", "buffer"] = "layer"
    """An output or a buffer that is a copy of an observed value has no stretch of its own."""
    main: str = ""
    """The operator that names its stretch."""
    row: Row | None = None
    is_float: bool = True
    harm: float | None = None
    """The outputs' SQNR if this error were the only one. It is measured only where it matters."""
    shows_in_outputs: bool = False
    """Whether the runtime's outputs are off in just the way that this error would make them."""
    coarse: Literal["thinned", "fused", "split"] | None = None
    """Why the rounding of several layers adds up in it; "split" if each was found right alone."""
    skips: tuple[str, ...] = ()
    """The doubtful taps that its stretch was continued through. That makes it a *bypass*: a second
    measurement of a value that reads such taps, from before them."""
    follows: tuple[str, ...] = ()
    """Of a bypass: the doubtful taps whose error is seen in this value."""
    ignores_skipped: bool = False
    """Whether their error does not show in it as it would, or they tell nothing of its input."""
    is_unclipped: bool = False
    """Whether it is wrong only in lying past its quantized range, which no integer can hold."""
    is_disputed: bool = False
    """Whether it differs from PyTorch's where NaN or Inf is involved."""
    is_random: bool = False
    is_unclear: bool = False
    """Whether its stretch has several layers."""
    fed_garbage: bool = False
    reads_unverified_input: bool = False
    makes: Literal["NaN", "Inf"] | None = None
    """From finite inputs."""
    lacks_nan: bool = False
    eager_is_finite: bool = True
    overflows: bool = False
    """Whether it is computed in fp16, and needs numbers that are too large for that."""
    scale_by: int = 0
    """The power of two that would bring its values into fp16's range. Above 0 they are flushed."""
    rounds_scales: bool = False
    """Whether its `loss` is that of the weights' scales, which the backend stores more coarsely."""
    cancels: bool = False
    """Whether it magnifies the rounding of its inputs, and ruins outputs that fp64 gets right."""
    is_stale: bool = False
    unseen_buffer: str | None = None
    """A buffer that it reads, which was only assumed to hold what the call before wrote."""
    unset_buffer: str | None = None
    """A delegate's buffer that would explain its error by starting with other contents."""
    inside: tuple[Culprit, ...] = ()
    """For control flow: what a look into the branch has found."""

    @property
    def is_doubtful(self) -> bool:
        """Whether it may not be what its stretch computes, so that its tap may not be true."""
        return not self.excess <= 1 or self.is_disputed

    @property
    def hides_small_faults(self) -> bool:
        """Whether its bound is that of several layers, none of which was measured alone."""
        return self.coarse in ("thinned", "fused")

    @property
    def is_lossy(self) -> bool:
        """Whether it is off by more than rounding is allowed to excuse."""
        is_narrow = self.is_float or self.rounds_scales
        most = constants.MOST_FLOAT_LOSS if is_narrow else constants.MOST_QUANTIZED_LOSS
        return not self.loss <= most


def refuted(measurements: Iterable[Measurement]) -> set[str]:
    """The doubtful taps behind which a reader had the right value. Their harm is not measured."""
    right = (item for item in measurements if item.ignores_skipped and not item.is_doubtful)
    return {name for item in right for name in item.skips}


@dataclass(frozen=True)
class CallEvidence:
    """What has to be proved of one call, and the measurements that there are for it."""

    taps: tuple[str, ...]
    """In the order of the graph."""
    ends: tuple[str, ...]
    """Every output and every buffer write."""
    measurements: tuple[Measurement, ...]


@dataclass(frozen=True)
class Comparison:
    """Whole outputs, beside those that they should be."""

    check: Check
    sqnr: float
    problems: tuple[str, ...] = ()
    """Why they are wrong, if they are."""
    is_close: bool = True
    """If they are neither wrong nor close, nothing is known."""
    suspects: tuple[Culprit, ...] = ()
    """Whom a search holds responsible for the problems."""
    cause: Cause | None = None
    is_bitwise: bool = False
    spoiled_by_taps: bool = False
    """Of the untapped program: its outputs are right, and the tapped program's are not."""
    on_device: bool = False


@dataclass(frozen=True)
class Run:
    """One run of a tapped program; or of the edge graph, held against the exported one."""

    calls: tuple[CallEvidence, ...]
    outputs: Comparison
    harmless_db: float
    """Outputs this close differ by a few roundings."""
    lossy_db: float = constants.LOSSY_DB
    """Outputs below this suffer from an error that the target's arithmetic explains."""
    near_db: float = -math.inf
    """Outputs below this are not healthy, even if every layer is right."""
    distance: float = math.inf
    """The SQNR of the float outputs, which is held against `near_db`."""
    has_unverified_input: bool = False
    """Whether the run may have had other inputs than the record's."""
    has_state: bool = False
    """Whether it writes to buffers or inputs, so that its outputs are not all that counts."""
    is_rewrite: bool = False
    """Whether it is of a graph after passes, which may change any value that no output shows."""
    has_delegates: bool = True
    is_quantized: bool = False
    eager_outputs_hold: Literal["NaN", "Inf"] | None = None
    unknown_precision: tuple[str, ...] = ()
    """The backends whose float type could not be measured."""


@dataclass(frozen=True)
class Forecast:
    """A layer that is right where it ran, and would harm the outputs in Arm's fp16 arithmetic."""

    layer: Culprit
    scale_by: int
    """As of a `Measurement`. At 0, it is a long sum that loses too much."""
    sqnr: float
    """Of the outputs."""


@dataclass(frozen=True)
class Evidence:
    """All that is known of one method."""

    planned: Mapping[Check, int]
    """How many of each check the question calls for."""
    runs: tuple[Run, ...]
    outputs: OutputCheck = _NOT_COMPARED
    passes: Run | None = None
    quantizer: Run | None = None
    """The graph that a quantizer has prepared, without rounding, held against the float one."""
    comparisons: tuple[Comparison, ...] = ()
    varies_in: str | None = None
    """The first value that differs between two runs on the same inputs."""
    doubts: tuple[str, ...] = ()
    """Those of the question itself, such as inputs that were made up."""
    calls: int = 1
    """How many calls each run should have."""
    not_run: str = ""
    """What is left to do, if the runs are only of the edge graph in PyTorch."""
    tapped_on_device: bool = False
    simulated: bool = False
    shipped_gap: float | None = None
    """The SQNR between the shipped file's worst outputs on the host and on the device."""
    shipped_changes: str = ""
    """How the shipped file is made otherwise than the program that was lowered here."""
    losses: tuple[Culprit, ...] = ()
    """Of each layer against the float model, the most harmful first."""
    reference_sqnr: Mapping[str, float] = field(default_factory=dict)
    unmatched: tuple[Unmatched, ...] = ()
    """The observed values that the float model does not have."""
    unmatched_by_passes: tuple[Unmatched, ...] = ()
    notes: tuple[str, ...] = ()
    text: Continuation | None = None
    language: Language | None = None
    loss: Loss | None = None
    has_criterion: bool = False
    """Whether the user has said how much loss is too much."""
    forecast: Forecast | None = None
    program: ProgramSummary | None = None
    model: ModelSummary | None = None

    def with_(self, *comparisons: Comparison) -> "Evidence":
        return replace(self, comparisons=(*self.comparisons, *comparisons))
