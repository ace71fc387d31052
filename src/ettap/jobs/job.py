"""A question about a recording: the model, how it is lowered and run, and what is right."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from executorch.exir.backend.partitioner import Partitioner
from torch import nn
from torch.export import ExportedProgram

from ettap._files import StrPath
from ettap.errors import EttapError
from ettap.etrecord.arguments import GivenCalls
from ettap.etrecord.inputs import Call
from ettap.lowering.background import BackgroundBuild
from ettap.lowering.lowering import Lowering
from ettap.lowering.recorded import RecordedLowering
from ettap.model.criteria import Criteria
from ettap.model.exported import ExportedModel, Model
from ettap.model.input_files import MOST_TAPPED, InputFiles
from ettap.model.prompt import Prompt
from ettap.model.schemes import Scheme
from ettap.passes.selectors import Predicate, Selector
from ettap.targets.runners import Command
from ettap.targets.target import Target

AnyInputs = GivenCalls | Mapping[str, GivenCalls | None] | StrPath | InputFiles | None


class Options(TypedDict, total=False):
    """What `diagnose` takes, and `fix`, `ablate`, `extract` and `repro` with it."""

    backend: str | None
    chip: str | None
    partitioner: Partitioner | Sequence[Partitioner] | None
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any
    method: str | None
    transform_passes: Any
    compile_config: Any
    backend_config: Any
    taps: Selector | Predicate | None
    tap_budget: int | None
    check_fidelity: bool
    first_output_only: bool
    metric: Callable[[Any, Any], float] | None
    min_score: float | None
    evaluate: Any
    max_drop: float | None
    samples: Any
    atol: float | None
    rtol: float | None
    quantize: Any
    calibration: Any
    reference: Model | None
    runner: Command | None
    device: str | None
    simulate: bool | None
    timeout: float | None
    repeat: int
    precision: str | None
    shipped: StrPath | bytes | None
    device_outputs: Any
    progress: Callable[[str], None] | None
    recipe: Any
    lowering: int | None
    prompt: str | None
    text: StrPath | None
    max_kl: float | None
    tokenizer: Any
    chat: bool
    new_tokens: int | None
    cache: bool
    trust: bool


@dataclass(frozen=True)
class Method:
    """One method of the model, with its calls."""

    given: ExportedModel
    subject: ExportedModel
    """What is lowered: the given one, or its quantized form."""
    scheme: Scheme | None
    """If it can be quantized again."""
    float_model: ExportedProgram | None
    prompt: Prompt | None = None
    original: nn.Module | None = None
    """The language model of transformers that an exporter has made this one of."""
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    buffer_addresses: Mapping[str, int] = field(default_factory=dict)
    """Methods share a buffer in PyTorch if it has the same address in both."""
    module_run: tuple[list[Call], list[list[Any]]] | None = None
    """As in `Export`."""
    files: InputFiles | None = None
    """If these have more calls than are tapped."""

    def with_calls(self, calls: list[Call]) -> "Method":
        given = self.given.with_calls(calls)
        subject = given if self.subject is self.given else self.subject.with_calls(calls)
        return replace(self, given=given, subject=subject, files=None)

    def fed_by(self, inputs: Any) -> "Method":
        is_screened = isinstance(inputs, InputFiles) and inputs.screens(self.given.exported)
        has_more = is_screened and len(self.given.calls) > MOST_TAPPED
        return replace(self, files=inputs) if has_more else self

    @property
    def all_doubts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.given.made_up, *self.doubts)))


@dataclass(frozen=True)
class Job:
    """What is to be lowered, run and judged."""

    methods: dict[str, Method]
    recorded: RecordedLowering
    lowering: Lowering
    """Of the first method."""
    target: Target
    criteria: Criteria
    taps: Selector | Predicate | None
    tap_budget: int
    repeat: int
    precision: str | None
    options: Options
    notes: list[str]
    background: BackgroundBuild | None = None
    builds: int = 0
    """How many lowerings its recording has taken, if that was made for this question."""

    def apart(self) -> list["Job"]:
        """One job for each method, since each is built by itself."""
        if len(self.methods) == 1:
            return [self]
        return [
            replace(self, methods={name: own}, lowering=self.lowering_of(name), notes=[], builds=0)
            for name, own in self.methods.items()
        ]

    def lowering_of(self, name: str) -> Lowering:
        """A backend's defaults may be those for the chip that was asked for."""
        own = Lowering.of(self.recorded, name, self.methods[name].subject.exported)
        is_same = own.backend.backend_id == self.lowering.backend.backend_id
        return replace(own, backend=self.lowering.backend) if is_same else own

    @property
    def is_simulated(self) -> bool:
        return self.lowering.is_simulated_on(self.target)

    def progress(self, step: str) -> None:
        if tell := self.options.get("progress"):
            tell(step)

    def only_method(self, action: str) -> tuple[str, Method]:
        if len(self.methods) > 1:
            raise EttapError(
                f"{action} works on one method at a time. Pass method= with one of: "
                f"{', '.join(self.methods)}."
            )
        return next(iter(self.methods.items()))
