"""A user's question, checked and made ready: the model, how it is lowered, and what is right."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict, cast

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ettap._files import StrPath, existing
from ettap.backends import Backend, backend_named, backend_of, known_backends
from ettap.errors import EttapError
from ettap.etrecord.arguments import GivenCalls, is_by_method
from ettap.etrecord.inputs import Call
from ettap.lowering.lowering import Lowering
from ettap.model.criteria import Criteria
from ettap.model.exported import (
    ExportedModel,
    Model,
    buffer_addresses,
    exported_model,
    first_output_only,
    reference_program,
)
from ettap.model.prompt import Prompt
from ettap.model.quantize import checked_recipe, quantized, scheme_of
from ettap.model.schemes import Scheme
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.selectors import Predicate, Selector
from ettap.passes.thinning import checked_budget
from ettap.targets.arithmetic_probes import has_fp16, probed
from ettap.targets.runners import Command
from ettap.targets.target import Target
from ettap.workers.pool import warm_up

AnyInputs = GivenCalls | Mapping[str, GivenCalls | None] | None
_PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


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
    tokenizer: Any
    new_tokens: int | None
    cache: bool


@dataclass(frozen=True)
class Method:
    given: ExportedModel
    subject: ExportedModel
    """What is lowered: the given one, or its quantized form."""
    scheme: Scheme | None
    """If it can be quantized again."""
    float_model: ExportedProgram | None
    lowering: Lowering | None = None
    """If it has its own, and is then built by itself."""
    prompt: Prompt | None = None
    context: int | None = None
    """The most tokens that its cache holds, if the program says so."""
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    buffer_addresses: Mapping[str, int] = field(default_factory=dict)
    """Methods share a buffer in PyTorch if it has the same address in both."""

    def with_calls(self, calls: list[Call]) -> "Method":
        given = self.given.with_calls(calls)
        subject = given if self.subject is self.given else self.subject.with_calls(calls)
        return replace(self, given=given, subject=subject)

    @property
    def all_doubts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.given.made_up, *self.doubts)))


class Source(ABC):
    """A model that comes with its own lowering."""

    @abstractmethod
    def backend(self, options: Options) -> Backend: ...

    @abstractmethod
    def methods(self, inputs: AnyInputs, options: Options) -> dict[str, Method]:
        """Each has its `lowering`."""

    @abstractmethod
    def all_methods(self, options: Options) -> set[str]:
        """Those that `method=` leaves out too."""

    @abstractmethod
    def number(self, options: Options) -> int:
        """By which `ettap apply` finds the lowering again."""

    @abstractmethod
    def program(
        self, options: Options, lowerings: Mapping[str, Lowering]
    ) -> ExecutorchProgramManager:
        """With all its methods, and with these in place of their own lowerings."""


@dataclass(frozen=True)
class Job:
    """What is to be lowered, run and judged."""

    methods: dict[str, Method]
    lowering: Lowering
    target: Target
    criteria: Criteria
    taps: Selector | Predicate | None
    tap_budget: int
    repeat: int
    precision: str | None
    options: Options
    notes: list[str]
    source: Source | None = None

    def apart(self) -> list["Job"]:
        """One job for each program that has to be built."""
        own = ((name, m, m.lowering) for name, m in self.methods.items() if m.lowering)
        jobs = [replace(self, methods={name: m}, lowering=lowering) for name, m, lowering in own]
        return jobs if len(jobs) > 1 else [self]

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


@contextlib.contextmanager
def opened_job(
    model: Model | Source, inputs: AnyInputs, options: Options, *, runs: bool = True
) -> Iterator[Job]:
    """Inside the block there are no gradients, and the caller's random numbers are left alone."""
    get: Any = options.get
    criteria = Criteria.of(options)
    if not isinstance(repeat := get("repeat", 2), int) or repeat < 1:
        raise EttapError(f"repeat is a number of runs, 1 or more; got {repeat!r}.")
    if (timeout := get("timeout")) is not None and not timeout > 0:
        raise EttapError(f"timeout is a number of seconds, more than 0; got {timeout!r}.")
    if (shipped := get("shipped")) is not None and not isinstance(shipped, bytes):
        existing(shipped, "shipped program")
    dtype = checked_precision(get("precision"))
    backend = backend_named(name) if (name := get("backend")) else backend_of(get("partitioner"))
    if isinstance(model, Source):
        backend = model.backend(options)
    backend.set_up()
    target = Target.of(get("runner"), timeout, get("simulate"), get("device"))
    backend = _for_chip(backend, model, options, target)
    if runs and not target.runner:
        if name or backend in known_backends():  # Of another, its partitions will tell the id.
            target.require(backend)
        warm_up()

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        if source := model if isinstance(model, Source) else None:
            methods = source.methods(inputs, options)
            lowering = next(method.lowering for method in methods.values() if method.lowering)
            wrappers = [TappingPartitioner(lowering.partitioners[0], get("taps"))]
        else:
            methods = _methods(cast(Model, model), inputs, options, backend)
            wrappers = _wrappers(backend, options, [method.subject for method in methods.values()])
            settings = map(get, ("transform_passes", "compile_config", "backend_config"))
            lowering = Lowering(backend, [wrapper.inner for wrapper in wrappers], *settings)
        if get("simulate") and not lowering.is_simulated_on(target):
            raise EttapError(f"{backend.title} has no simulator. Leave out simulate= (--simulate).")
        if runs and any(has_fp16(method.subject.exported) for method in methods.values()):
            used = (p for m in methods.values() for p in (m.lowering or lowering).partitioners)
            target = probed(target, (backend_of(each).backend_id for each in used))
        is_training = (
            isinstance(model, nn.Module) and not isinstance(model, GraphModule) and model.training
        )
        notes = ["The model is in training mode. Call model.eval() if it matters."] * is_training
        notes += [f"It ran on {target.device}."] * bool(target.device)
        taps, budget = get("taps") or wrappers[0].taps, get("tap_budget")
        budget = wrappers[0].tap_budget if budget is None else checked_budget(budget)
        yield Job(
            methods, lowering, target, criteria, taps, budget, repeat, dtype, options, notes, source
        )


def _for_chip(backend: Backend, model: Model | Source, options: Options, target: Target) -> Backend:
    is_chosen = isinstance(model, Source) or options.get("partitioner") is not None
    chip, phone = options.get("chip"), target.runner and target.runner.phone
    if chip is None and phone and backend.follows_the_phone and not is_chosen:
        chip = phone.chip or None
    if chip is None:
        return backend
    if is_chosen:
        raise EttapError("Your own partitioner decides the chip. Leave out chip= (--chip).")
    if backend.for_chip is None:
        able = " and ".join(each.name for each in known_backends() if each.for_chip)
        raise EttapError(f"{backend.title} compiles for no one chip. chip= is for {able}.")
    return backend.for_chip(str(chip))


def checked_precision(precision: Any) -> str | None:
    """The name in torch of the float type that `precision=` says the delegates compute in."""
    name = str(precision).lower().removeprefix("torch.")
    if precision is None or (name := _PRECISIONS.get(name, name)) in _PRECISIONS.values():
        return None if precision is None else name
    raise EttapError(f"precision is one of {', '.join(_PRECISIONS)}; got {precision!r}.")


def _methods(
    model: Model, inputs: AnyInputs, options: Options, backend: Backend
) -> dict[str, Method]:
    """If the inputs are given by method, so are the options that belong to one."""
    chosen = options.get("method")
    if inputs is None and isinstance(model, Mapping):
        inputs = dict.fromkeys(model)
    if not isinstance(inputs, Mapping) or not is_by_method(inputs):
        return {chosen or "forward": _method(model, chosen or "forward", inputs, options, backend)}
    if not inputs or (chosen and chosen not in inputs):
        raise EttapError(f"`inputs` has none for {chosen or 'any method'}. Give them by its name.")
    names = [chosen] if chosen else list(inputs)
    if len(names) > 1 and options.get("device_outputs") is not None:
        raise EttapError("device_outputs= are those of one method. Pass method=.")

    def own_options(name: str) -> Any:
        own: dict[str, Any] = dict(options)
        for key in ("kwargs", "dynamic_shapes", "calibration"):
            if own.get(key) is not None:
                if not isinstance(own[key], Mapping) or not own[key].keys() <= inputs.keys():
                    raise EttapError(f"`inputs` is a dict by method, so {key}= must be one too.")
                own[key] = own[key].get(name)
        return own

    return {name: _method(model, name, inputs[name], own_options(name), backend) for name in names}


def _method(
    model: Model, name: str, inputs: GivenCalls | None, options: Options, backend: Backend
) -> Method:
    get: Any = options.get
    tell = get("progress") or (lambda step: None)
    recipe = checked_recipe(get("quantize"), backend) if get("quantize") else None
    tell("Exporting")
    shapes = get("dynamic_shapes")
    given = exported_model(model, inputs, kwargs=get("kwargs"), dynamic_shapes=shapes, method=name)
    if get("first_output_only"):
        given = first_output_only(given)
    subject, scheme, reference = given, None, get("reference")
    if recipe:
        tell("Quantizing")
        scheme = scheme_of(given, recipe, backend, get("calibration"))
        subject = quantized(given, scheme)
        reference = given.exported if reference is None else reference
    if reference is not None:
        reference = reference_program(reference, given.arguments(given.calls[0]), shapes, name)
    return Method(given, subject, scheme, reference, buffer_addresses=buffer_addresses(model, name))


def _wrappers(
    backend: Backend, options: Options, subjects: list[ExportedModel]
) -> list[TappingPartitioner]:
    """The partitioner of a lowering script can be given as it is, tapped or not."""
    given = options.get("partitioner")
    if given is None and backend.partitioner_for:
        given = backend.partitioner_for([subject.exported for subject in subjects])
    elif given is None:
        if backend.partitioner is None:
            raise EttapError(f"{backend.title} has no default partitioner. Pass partitioner=.")
        given = backend.partitioner(any(subject.is_quantized for subject in subjects))
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed:
        raise EttapError("partitioner= is an empty list. Give at least one.")
    return [
        p if isinstance(p, TappingPartitioner) else TappingPartitioner(p, options.get("taps"))
        for p in listed
    ]
