"""`prompt=`: prefill and decode steps, along the text that the reference writes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ettap.eager.interpreter import Interpreter
from ettap.errors import EttapError
from ettap.etrecord.inputs import Call, flat_calls, slots_of_graph
from ettap.jobs.job import Job, Method
from ettap.model.prompt import Interface, Prompt, Tokenizer, likeliest

_NEW_TOKENS = 8


def with_prompt(job: Job) -> Job:
    """Every method that takes tokens gets the prompt's calls in place of its own."""
    text, count = job.options.get("prompt"), job.options.get("new_tokens")
    if text is None:
        return job
    if not isinstance(count := _NEW_TOKENS if count is None else count, int) or count < 1:
        raise EttapError(f"new_tokens is a number of tokens, 1 or more; got {count!r}.")
    methods = dict(job.methods)
    for name, method in job.methods.items():
        if interface := Interface.of(slots_of_graph(method.subject.exported)):
            job.progress("Continuing the prompt in PyTorch")
            given = job.options.get("tokenizer") or _own_tokenizer(method)
            tokenizer = Tokenizer.of(given, is_chat=job.options.get("chat", False))
            methods[name] = _prompted(method, interface, text, tokenizer, count)
    if not any(method.prompt for method in methods.values()):
        raise EttapError(
            "A prompt needs a method that takes a batch of tokens, and besides only their "
            "positions or a mask. Give this model its inputs with --inputs (inputs=)."
        )
    return replace(job, methods=methods)


def _own_tokenizer(method: Method) -> Any:
    """A model of transformers knows where it came from."""
    modules = method.given.module.modules() if method.given.module is not None else ()
    if name := next(filter(None, (getattr(each, "name_or_path", "") for each in modules)), None):
        return name
    raise EttapError("The prompt needs the model's tokenizer. Give --tokenizer (tokenizer=).")


def _prompted(
    method: Method, interface: Interface, text: str, tokenizer: Tokenizer, count: int
) -> Method:
    tokens, longest = tokenizer.encode(text), interface.lengths.stop - 1
    given, exported = tuple(tokens), method.subject.exported
    has_cache = any(
        role == "position" and len(slot.sizes) < 2
        for role, slot in zip(interface.roles, interface.slots, strict=True)
    )
    room = method.context or (len(given) + count if has_cache else longest)
    if not 0 < len(given) <= room:
        raise EttapError(
            f"The prompt has {len(given)} tokens, and the model takes from 1 to {room}. Give "
            "another prompt."
        )
    count = min(count, room - len(given) + 1)
    calls: list[Call] = []
    places: list[tuple[int, int]] = []

    def steps() -> Iterator[Call]:
        done = 0
        while len(tokens) - len(given) < count:
            start = done if has_cache else 0
            done = min(len(tokens), start + longest)
            calls.append(interface.call(tokens[start:done], start))
            if done == len(tokens):
                places.append((len(calls) - 1, done - start - 1))
            yield flat_calls(tuple(calls[-1]), interface.slots)[0]

    reference = Interpreter(method.float_model or exported)
    for values in reference.run(steps()):
        if places and places[-1][0] == len(calls) - 1:
            tokens.append(likeliest(reference.outputs_in(values), places[-1][1]))
    against = "the float model" if method.float_model else "the model in PyTorch"
    prompt = Prompt(text, tokenizer, against, given, tuple(tokens[len(given) :]), tuple(places))
    return replace(method.with_calls(calls), prompt=prompt)
