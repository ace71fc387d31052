"""The parts of a report."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ettap.errors import Stage

Verdict = Literal["healthy", "faulty", "inconclusive"]
Fidelity = Literal["bitwise", "changed", "unchecked"]
Kind = Literal["backend", "kernel", "pass", "export", "quantization", "precision"]
Status = Literal[
    "ok",
    "wrong",
    "unconfirmed",
    "suspect",
    "victim",
    "random",
    "unreliable",
    "imprecise",
    "unjudged",
]
"""What a row's local error means.

- ok: rounding explains it, and it is small.
- wrong: rounding does not explain it, and something besides its tap shows that.
- unconfirmed: rounding does not explain it, but only its tap shows that.
- imprecise: the number format explains it, but it is large: a loss over 2%, or a harmless overflow.
- unjudged: its stretch is too coarse, or its inputs too uncertain, to vouch for it.
- suspect: it differs only where NaN or Inf is involved; a fault if that reaches the outputs.
- victim: an earlier fault fed it NaN, Inf, garbage or an unknown value, so it cannot be judged.
- random: it draws random numbers, and cannot be judged.
- unreliable: the tap shows another value than the one that the next layers used.
"""


@dataclass(frozen=True)
class Error:
    """How far an actual tensor is from its reference."""

    sqnr: float
    """In dB. Infinite if they are equal; minus infinity if they differ in NaN or Inf."""
    max_abs: float
    max_rel: float
    """Among the elements whose reference is not zero."""
    cosine: float
    differing: float
    """The share of elements that are not equal."""
    steps: float | None = None
    """The largest error in quantization steps, for a quantized value."""


@dataclass(frozen=True)
class Mismatch:
    """One element that differs from its reference."""

    index: tuple[int, ...]
    reference: int | float
    actual: int | float


@dataclass(frozen=True)
class Detail:
    """A value beside what its own stretch gives in PyTorch."""

    low: float
    high: float
    reference_counts: tuple[int, ...]
    """A histogram from `low` to `high`: of the finite elements, or of an even sample of them."""
    actual_counts: tuple[int, ...]
    channel_axis: int
    channels_per_bar: int
    channel_errors: tuple[float, ...]
    """The largest absolute error in each run of `channels_per_bar` channels."""
    worst: tuple[Mismatch, ...]


@dataclass(frozen=True)
class RowOnCore:
    """One observed value on one of several emulated cores."""

    core: str
    status: Status
    local_sqnr: float


@dataclass(frozen=True)
class OutputsOnCore:
    """The verdict for one of several emulated cores, and the SQNR of its outputs."""

    core: str
    verdict: Verdict
    sqnr: float


@dataclass(frozen=True)
class Row:
    """One observed value, in the call in which it is worst."""

    name: str
    module: str
    ops: tuple[str, ...]
    source: str | None
    computed_by: str
    """A backend's id, or "portable"."""
    precision: str
    shape: tuple[int, ...]
    call: int
    status: Status
    local: Error
    """Against its own stretch, run in PyTorch on the runtime's inputs."""
    accumulated: Error
    """Against the whole model, run in PyTorch."""
    noise_floor: float
    """The local SQNR that rounding alone could come down to."""
    headroom: float | None = None
    """For an fp16 value near overflow: 65504 over its largest magnitude."""
    reference_sqnr: float | None = None
    """The local SQNR against the float model or other reference, where it has this value."""
    method: str = "forward"
    detail: Detail | None = field(default=None, repr=False)
    cores: tuple[RowOnCore, ...] = ()
    """If it ran on several. The other fields are of the worst."""
    backend: str = ""
    """The delegate's name as its makers spell it, such as "Core ML"."""

    @property
    def by(self) -> str:
        """Who computes it, for a table. Reports before version 5 have only the backend's id."""
        return self.backend or self.computed_by.removesuffix("Backend")

    @property
    def local_sqnr(self) -> float:
        return self.local.sqnr

    @property
    def accumulated_sqnr(self) -> float:
        return self.accumulated.sqnr


@dataclass(frozen=True)
class Range:
    """What a layer's quantized output can hold, beside what the float layer puts out."""

    representable: tuple[float, float]
    needed: tuple[float, float]
    clipped_share: float
    counts: tuple[int, ...] = ()
    """A histogram of the float values, over `needed`."""


@dataclass(frozen=True)
class Harm:
    """The SQNR of the float model's outputs, if one layer's loss were the only one."""

    sqnr: float
    weights: float | None = None
    """With only that of its weights. None if they are not quantized, or were not tried apart."""
    activations: float | None = None
    cause: Literal["clipping", "shared_scale", "channel_ranges", "outlier", "rounding"] | None = (
        None
    )
    why: str = ""
    """The cause, in words and numbers."""


@dataclass(frozen=True)
class Loss:
    """What the model as it ships has lost against the float model."""

    to: Literal["quantization", "half precision", "the rewrite"]
    sqnr: float
    float_score: float | None = None
    is_faithful: bool | None = None
    """Whether the backend computes the graph that it was given. None if that is not known."""


class Step(NamedTuple):
    """One mix of precisions that a search has tried."""

    score: float
    size: int
    """Of the weights, in bytes."""


@dataclass(frozen=True)
class Culprit:
    """A stretch at fault."""

    kind: Kind
    module: str
    """The qualified name of its main operator's module; "" is the model's own `forward`."""
    modules: tuple[str, ...]
    ops: tuple[str, ...]
    source: str | None
    """`file:line` in the user's code. None if no frame is theirs."""
    local_sqnr: float
    problem: str
    """What is wrong with it: "is computed wrongly by XNNPACK"."""
    node: str = ""
    call: int = 0
    arguments: tuple[str, ...] = ()
    """Each operator with its arguments."""
    mismatches: tuple[Mismatch, ...] = ()
    """The first few."""
    mismatched_share: float = 0.0
    range: Range | None = None
    method: str = "forward"
    nodes: tuple[str, ...] = ()
    """The names of its operators in the edge graph."""
    needs: tuple[str, ...] = ()
    """The other modules without which it is right, where a search has looked for them."""
    module_class: str = ""
    computed_by: str = ""
    """Who computes it: "XNNPACK", or "the portable kernel aten::erf"."""
    advice: str = ""
    """What to do next. MODEL stands for the arguments of the command line."""
    lowered_to: tuple[str, ...] = ()
    """The operators of the converted program that it became, if that was simulated."""
    hazard: str = ""
    """An inner value that overflows or underflows fp16, with its range."""
    introduced_in: Literal["translation", "pass", "runtime"] | None = None
    """Where the backend goes wrong, if a simulation has told."""
    introduced_by: str | None = None
    """The converter's pass that makes it wrong, such as "common::fuse_conv_scale"."""
    also_introduced_by: tuple[str, ...] = ()
    """Later passes that do the same once that one is left out."""
    harm: Harm | None = None
    """Of a loss against the float model. None if a group that it is in does too little to split."""
    operator: str = ""
    """The operator that `source` is of, where `module` holds several or is the model itself."""
    witness: str = ""
    """What bears it out besides its own tap: "the next layer, head, reads the wrong value"."""
    effect: str = ""
    """What it does to the outputs: "alone, it brings the outputs down to 12.3 dB"."""
    cores: tuple[str, ...] = ()
    """If it ran on several emulated cores: those on which it is at fault."""

    @property
    def is_delegated(self) -> bool:
        """Whether keeping it off the delegate could help."""
        is_portable = self.computed_by.startswith(("the portable", "a graph pass", "the model"))
        return self.kind == "backend" or (self.kind == "precision" and not is_portable)


@dataclass(frozen=True)
class Failure:
    """A program that gives no outputs at all."""

    stage: Stage
    message: str
    """The backend's or the runtime's own words."""


@dataclass(frozen=True)
class Cause:
    """Something that makes results differ, and is no layer's fault."""

    kind: Literal[
        "nondeterminism", "input_layout", "uninitialized_buffer", "unbounded_size", "cache_scales"
    ]
    message: str
    breaks_outputs: bool


@dataclass(frozen=True)
class OutputCheck:
    """How the outputs compare with the reference, and with the user's criteria."""

    sqnr: float
    """Of the worst output against PyTorch, in the worst call."""
    problems: tuple[str, ...] = ()
    """Why the outputs are wrong; empty if they are not."""
    score: float | None = None
    """The user's metric, in the worst call."""
    against: str = "the model"
    """Which model ran in PyTorch for `sqnr`."""
    metric: str = ""
    """What `score` is: "sqnr", "cosine", "top1" or "kl"; or "metric=f" or "evaluate=f", by name."""
    score_error: float | None = None
    """The standard error of `score`, if that can be told."""


@dataclass(frozen=True)
class ProgramSummary:
    """How much of a program is delegated, and its size."""

    delegated: int
    layers: int
    """The operators that calculate. Views, casts and quantization's own do not count."""
    size: int | None = None
    """Of the untapped .pte and its .ptd, in bytes. None if that was not built."""


@dataclass(frozen=True)
class ModelSummary:
    """Enough of the model in PyTorch, in float if that is known, to tell whether it has changed."""

    weights: dict[str, int]
    """A checksum of each. There are none for a quantized model."""
    inputs: str
    """A digest of all calls."""
    outputs: tuple[tuple[float, ...], ...]
    """Of each, over all calls: a few sums of its elements, with signs that are drawn at random."""
    elements: int
    """Of the smallest output, over all calls."""
    same_db: float
    """Outputs this close to each other differ only by rounding."""


@dataclass(frozen=True)
class Runs:
    """How many runs there were, how many were wrong, and the worst."""

    count: int
    wrong: int
    sqnr: float
    """Of the worst."""


@dataclass(frozen=True)
class Shipped:
    """How the user's own .pte does on this machine and on the device."""

    wrong_on: Literal["neither", "host", "device", "both", "both, differently"]
    host: Runs | None
    """None if it cannot run here."""
    device: Runs | None
    """None if there were neither outputs from a device nor a runner."""


@dataclass(frozen=True)
class Continuation:
    """How a language model goes on from a prompt, if each step takes the likeliest token."""

    prompt: str
    against: str
    """Which model is the reference."""
    tokens: tuple[str, ...]
    """The reference's."""
    departs_at: int | None = None
    """The index of the first of those for which the lowered program has another."""
    instead: str | None = None


Source = Literal["rewrites", "quantization", "backend"]
"""A step from the model to its program. The rewrites are the exporter's, and its passes'."""
Role = Literal[
    "embedding",
    "norms",
    "attention's projections",
    "rotary",
    "cache",
    "attention's products",
    "mask and softmax",
    "feed-forward",
    "residual",
    "head",
]


@dataclass(frozen=True)
class PartLoss:
    """The KL divergence of a language model, if only the layers of one part of it had a loss."""

    role: Role | None
    """None stands for all roles."""
    block: int | None
    """None stands for all blocks, and for what lies outside them."""
    kl: float


@dataclass(frozen=True)
class Language:
    """How a language model's program predicts, beside a reference that is fed the same tokens."""

    against: str
    over: str
    """The prompt, or the name of a text."""
    tokens: int
    kl: float
    """The mean KL divergence of its predictions from the reference's, in nats."""
    kl_error: float
    """The standard error of that."""
    top1: float
    """The share of the tokens after which both find the same one likeliest."""
    certainty: float
    """The KL divergence that an even guess would have."""
    max_kl: float | None
    """The most that passes. None if the user has given a target of their own."""
    sources: dict[Source, float]
    """The KL divergence that each step makes by itself, on the prompt."""
    parts: tuple[PartLoss, ...] = ()
    """On the prompt too."""
    at_fault: tuple[Source, ...] = ()
    method: str = "forward"


@dataclass(frozen=True)
class Unmatched:
    """A node that could not be compared."""

    name: str
    module: str
    reason: str


def by_harm(loss: Culprit) -> tuple[bool, float]:
    return (False, loss.harm.sqnr) if loss.harm else (True, loss.local_sqnr)
