"""From a function's arguments to a job. A model that is no recording yet is recorded here."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from torch.fx import GraphModule

from ettap._files import existing
from ettap._upstream.versions import installed_remark
from ettap.backends import Backend, backend_named, backend_of, known_backends
from ettap.errors import EttapError
from ettap.jobs import of_a_model, of_a_recording
from ettap.jobs.job import AnyInputs, Job, Options
from ettap.lowering.lowering import Lowering
from ettap.lowering.tapped import TapRequest
from ettap.model.criteria import Criteria
from ettap.model.exported import Model
from ettap.passes.selectors import as_selector
from ettap.passes.thinning import checked_budget
from ettap.recording.of_a_module import planned_lowering, watched_lowering
from ettap.recording.recording import Recording
from ettap.targets.arithmetic_probes import has_fp16, probed
from ettap.targets.target import Target
from ettap.workers.pool import warm_up

_NO_CODE = (
    "Nothing could be lowered again. Further builds would add closer taps where a row holds "
    "several layers, and the search for the pass or the layer behind a crash. {}"
)
_PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@contextlib.contextmanager
def opened_job(
    model: Model | Recording, inputs: AnyInputs, options: Options, command: str = "diagnose"
) -> Iterator[Job]:
    """Inside the block there are no gradients, and the caller's random numbers are left alone.

    A module's lowering is only planned, so that a bad option costs none: see `with_own_build`.
    """
    get: Any = options.get
    runs, untested = command != "lower", installed_remark()
    criteria = Criteria.of(options)
    if not isinstance(repeat := get("repeat", 2), int) or repeat < 1:
        raise EttapError(f"repeat is a number of runs, 1 or more; got {repeat!r}.")
    if (timeout := get("timeout")) is not None and not timeout > 0:
        raise EttapError(f"timeout is a number of seconds, more than 0; got {timeout!r}.")
    if (shipped := get("shipped")) is not None and not isinstance(shipped, bytes):
        existing(shipped, "shipped program", kinds=["program"])
    dtype = checked_precision(get("precision"))
    name = get("backend")
    backend = backend_named(name) if name else backend_of(get("partitioner"))
    if recorded := model.chosen(get("lowering")) if isinstance(model, Recording) else None:
        backend = of_a_recording.backend_in(recorded, name)
    backend.set_up()
    target = Target.of(get("runner"), timeout, get("simulate"), get("device"))
    backend = _for_chip(
        backend, bool(recorded) or get("partitioner") is not None, get("chip"), target
    )
    if runs and not target.runner:
        # A diagnosis checks what it can without one. Another's partitions will tell its id.
        if command != "diagnose" and (name or backend in known_backends()):
            target.require(backend)
        warm_up()

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        if recorded:
            methods, own = of_a_recording.methods_in(recorded, inputs, options), TapRequest()
        else:
            methods = of_a_model.methods_in(cast(Model, model), inputs, options, backend)
            stock, own = of_a_model.stock_lowering(backend, options, methods)
            recorded = planned_lowering({n: m.subject.exported for n, m in methods.items()}, stock)
        first, method = next(iter(methods.items()))
        lowering = Lowering.of(recorded, first, method.subject.exported)
        lowering = lowering if isinstance(model, Recording) else replace(lowering, backend=backend)
        if get("simulate") and not lowering.is_simulated_on(target):
            raise EttapError(f"{backend.title} has no simulator. Leave out simulate= (--simulate).")
        used = [backend_of(each) for name in methods for each in recorded.partitioners(name)]
        namesakes = {each.registered_as: each.backend_id for each in used if each.registered_as}
        target = replace(target, namesakes=tuple(namesakes.items()))
        if runs and any(has_fp16(method.subject.exported) for method in methods.values()):
            target = probed(target, (each.backend_id for each in used))
        is_training = (
            isinstance(model, nn.Module) and not isinstance(model, GraphModule) and model.training
        )
        notes = ["The model is in training mode. Call model.eval() if it matters."] * is_training
        notes += [f"It ran on {target.device}."] * bool(target.device)
        notes += filter(None, [untested])
        notes += [_NO_CODE.format(recorded.obstacle)] * bool(recorded.obstacle)
        taps = own.taps if get("taps") is None else as_selector(get("taps"))
        budget = own.budget if get("tap_budget") is None else checked_budget(get("tap_budget"))
        yield Job(
            methods,
            recorded,
            lowering,
            target,
            criteria,
            taps,
            budget,
            repeat,
            dtype,
            options,
            notes,
        )


@contextlib.contextmanager
def with_own_build(job: Job) -> Iterator[Job]:
    """A module's planned lowering is made and watched. Its program is the untapped one."""
    if job.recorded.number or job.recorded.outcome:
        yield job
        return
    job.progress("Lowering")
    passes = next(iter(job.recorded.passes), None)
    stock = replace(job.lowering, transform_passes=passes, recorded=None)
    with contextlib.ExitStack() as stack:
        request = TapRequest(job.taps, job.tap_budget)
        recorded, background = watched_lowering(job.recorded, stock, request, stack)
        lowering = replace(job.lowering, recorded=recorded)
        yield replace(job, recorded=recorded, lowering=lowering, background=background, builds=1)


def _for_chip(backend: Backend, is_chosen: bool, chip: Any, target: Target) -> Backend:
    """`is_chosen` says that the partitioner is the user's."""
    phone = target.runner and target.runner.phone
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
