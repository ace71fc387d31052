"""`prompt=` and `text=`: prefill and decode steps, along the text that the reference writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ettap._files import existing, read_text
from ettap.calls.blind_spots import of_the_calibration
from ettap.eager.interpreter import Interpreter
from ettap.errors import EttapError
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.inputs import flat_calls
from ettap.etrecord.plans import plan_of
from ettap.jobs.job import Job, Method
from ettap.measure.scoring import in_pytorch
from ettap.model.exported import private_copy
from ettap.model.feeders import CacheFeeder, Feeder, feeder_of
from ettap.model.prompt import Passage, Prompt
from ettap.model.tokenizer import Tokenizer
from ettap.report.types import Cause
from ettap.targets.integer_interface import IntegerInterface, grid_for

_NEW_TOKENS = 8
_OPENING_WORDS = 4
"""Of a text, where they stand for a prompt."""
_MOST_TOKENS, _LONGEST_PASSAGE = 512, 128
"""Of a text. Each passage starts from an empty cache."""
_SAME_SCALE = 0.01


def with_prompt(job: Job) -> Job:
    """Every method that takes tokens gets the prompt's calls in place of its own."""
    get: Any = job.options.get
    if get("prompt") is None and get("text") is None:
        return job
    if not isinstance(count := get("new_tokens", _NEW_TOKENS), int) or count < 1:
        raise EttapError(f"new_tokens is a number of tokens, 1 or more; got {count!r}.")
    file = existing(get("text"), "text") if get("text") is not None else None
    text = read_text(file) if file else ""
    if file and not text.strip():
        raise EttapError(f"{str(file)!r} is empty. Give a file of text like the model's inputs.")
    prompt, feeders = get("prompt", " ".join(text.split()[:_OPENING_WORDS])), _feeders(job)
    methods, cause = dict(job.methods), _of_the_handover(job, feeders)
    widths = [each.lengths.start for each in feeders.values() if isinstance(each, CacheFeeder)]
    for name, feeder in feeders.items():
        job.progress("Continuing the prompt in PyTorch")
        given = get("tokenizer") or _own_tokenizer(methods[name])
        tokenizer = Tokenizer.of(given, is_chat=get("chat", False))
        # As in the app, a wide method reads the prompt, and the narrowest one writes.
        has_partner = isinstance(feeder, CacheFeeder) and len(set(widths)) > 1
        writes = not has_partner or feeder.lengths.start == min(widths)
        method = _prompted(
            methods[name], feeder, prompt, tokenizer, count if writes else 1, has_partner and writes
        )
        assert method.prompt is not None
        passages = _passages(feeder, Tokenizer.of(given), text) if file else []
        own = replace(method.prompt, file=file.name if file else "", passages=passages, cause=cause)
        notes = *method.notes, *of_the_calibration(method, Interpreter(method.subject.exported))
        methods[name], cause = replace(method, prompt=own, notes=notes), None
    return replace(job, methods=methods)


def _feeders(job: Job) -> dict[str, Feeder]:
    constants = job.recorded.constant_methods or {}
    found = {
        name: feeder
        for name, method in job.methods.items()
        if (feeder := feeder_of(method.subject.exported, method.subject.calls[0], constants))
    }
    if not found:
        raise EttapError(
            "A prompt needs a method that takes a batch of tokens, and besides only their "
            "positions, masks and cache. Give this model its inputs with --inputs (inputs=)."
        )
    return found


def _own_tokenizer(method: Method) -> Any:
    """A model of transformers knows where it came from."""
    roots = (each for each in (method.given.module, method.original) if each is not None)
    modules = (module for root in roots for module in root.modules())
    if name := next(filter(None, (getattr(each, "name_or_path", "") for each in modules)), None):
        return name
    raise EttapError("The prompt needs the model's tokenizer. Give --tokenizer (tokenizer=).")


def _prompted(
    method: Method, feeder: Feeder, text: str, tokenizer: Tokenizer, count: int, is_late: bool
) -> Method:
    """With `is_late`, the calls start at the prompt's last token, on the reference's cache."""
    tokens = tokenizer.encode(text)
    given, of_the_prompt = tuple(tokens), feeder.spans(0, len(tokens))
    if not (tokens and feeder.has_room_for(of_the_prompt[-1])):
        raise EttapError(
            f"The prompt has {len(given)} tokens, and the model takes from 1 to {_room(feeder)}. "
            "Give another prompt."
        )

    def spans() -> Iterator[range]:
        yield from of_the_prompt
        while len(tokens) - len(given) < count:
            if not feeder.has_room_for(last := range(len(tokens) - 1, len(tokens))):
                return
            yield last

    original = partial(_logits_by, private_copy(method.original)) if method.original else None
    run, made = in_pytorch(method.float_model or method.subject.exported)(), []
    for step in feeder.steps(lambda calls: run(_checked(calls, feeder)), tokens, spans()):
        made.append((step.span, step.call))
        if step.span.stop == len(tokens):
            rows = original(tokens) if original else feeder.rows(step.span, step.outputs)
            tokens.append(int(rows[-1].argmax()))
    whole = Passage(tokens, [span for span, _ in made])
    kept = [(span, call) for span, call in made if span.stop >= len(given) or not is_late]
    against = "the float model" if method.float_model else "the model in PyTorch"
    against = "the original model" if original else against
    new, own = tuple(tokens[len(given) :]), [span for span, _ in kept]
    prompt = Prompt(text, tokenizer, feeder, against, given, new, own, whole, original)
    return replace(method.with_calls([call for _, call in kept]), prompt=prompt)


def _checked(calls: list[Any], feeder: Feeder) -> list[Any]:
    return flat_calls(list(map(tuple, calls)), feeder.slots)


def _logits_by(model: nn.Module, tokens: Sequence[int]) -> Tensor:
    logits: Tensor = model.eval()(torch.tensor([tokens])).logits[0]
    return logits.float()


def _room(feeder: Feeder, most: int = 2**20) -> int:
    """The most tokens of a text that it can be fed."""
    counts = range(min(most, feeder.context), 0, -1)
    return next(count for count in counts if feeder.has_room_for(feeder.spans(0, count)[-1]))


def _passages(feeder: Feeder, tokenizer: Tokenizer, text: str) -> list[Passage]:
    """The text's first tokens. Each passage begins as the app begins a text."""
    start, length = tokenizer.encode("")[:1], _room(feeder, _LONGEST_PASSAGE)
    tokens = tokenizer.encode(text[: _MOST_TOKENS * 32])[len(start) :][:_MOST_TOKENS]
    step = max(1, length - len(start))
    pieces = ([*start, *tokens[at : at + step]] for at in range(0, len(tokens), step))
    return [Passage(piece, feeder.spans_for_every_row(len(piece))) for piece in pieces]


def _of_the_handover(job: Job, feeders: Mapping[str, Feeder]) -> Cause | None:
    """The app copies a quantized cache's bytes, so all its inputs and outputs need one scale."""
    if not isinstance(program := job.lowering.own_build, LoweredProgram):
        return None
    first: dict[int, tuple[str, Any]] = {}
    for name, feeder in feeders.items():
        plan, graph = plan_of(program.executorch_program, name), job.methods[name].subject.exported
        interface = IntegerInterface.of(plan, graph)
        held = [
            each for each, r in zip(interface.inputs, feeder.roles, strict=True) if r == "cache"
        ]
        for index, places in enumerate(zip(interface.outputs[1:], held, strict=False)):
            for verb, place in zip(("returns", "reads"), places, strict=True):
                if (grid := grid_for(*place)) is None:
                    continue
                said = f"{name} {verb} it with scale {grid.scale:.4g} and zero {grid.zero_point}"
                earlier, wanted = first.setdefault(index, (said, grid))
                is_same = abs(grid.scale / wanted.scale - 1) <= _SAME_SCALE
                if not is_same or abs(grid.zero_point - wanted.zero_point) > 1:
                    message = (
                        f"The app copies the bytes of the cache {held[index][0].name!r}, but "
                        f"{earlier}, and {said}. Give all of them one quantization."
                    )
                    return Cause("cache_scales", message, breaks_outputs=True)
    return None
