"""Inputs as people have them: tuples, keyword arguments, a tokenizer's output, or a list."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap._limits import CALLS
from ettap._upstream import pytree
from ettap.devtools.record.inputs import Call, Slot, flat_calls, slots_of_graph, split_calls
from ettap.errors import EttapError

Given = tuple[Any, ...] | Mapping[str, Any]
"""The inputs of one call."""
GivenCalls = Given | Sequence[Given]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# What a tokenizer adds unasked, and the value at which a model that does not take it loses nothing.
_NEUTRAL = {"attention_mask": 1, "token_type_ids": 0}


def is_by_method(inputs: Any) -> bool:
    """Otherwise a dict holds keyword arguments."""

    def are_calls(value: Any) -> bool:
        calls = value if isinstance(value, list) and value else [value]
        return value is None or all(isinstance(call, tuple | Mapping) for call in calls)

    return isinstance(inputs, Mapping) and all(map(are_calls, inputs.values()))


def calls_in(inputs: Any) -> list[Given]:
    if isinstance(inputs, Mapping):
        return [inputs]
    if not isinstance(inputs, list) or not any(isinstance(call, Mapping) for call in inputs):
        return list(split_calls(inputs))
    CALLS.check(len(inputs), "`inputs`")
    return [each for call in inputs for each in calls_in(call)]


def for_export(module: nn.Module, call: Given, kwargs: Mapping[str, Any]) -> Arguments:
    if not isinstance(call, Mapping):
        return call, dict(kwargs)
    parameters = inspect.signature(module.forward).parameters
    named = _as_tensors(call)
    if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        named = _only(named, list(parameters))
    return (), {**{key: named[key] for key in parameters if key in named}, **named, **kwargs}


@dataclass(frozen=True)
class Signature:
    """How a program is called."""

    slots: list[Slot]
    names: list[str]
    """Of the arguments, the keywords last."""
    structure: tuple[Any, ...]
    """The arguments, with a number for each flat input."""
    keywords: list[str]
    out_spec: Any

    @staticmethod
    def of(program: ExportedProgram) -> "Signature":
        spec, slots = program.call_spec.in_spec, slots_of_graph(program)
        places, keywords = pytree.tree_unflatten(range(spec.num_leaves), spec)
        names = program.module_call_graph[0].signature.forward_arg_names or [s.name for s in slots]
        names, structure = [*names[: len(places)], *keywords], (*places, *keywords.values())
        return Signature(slots, names, structure, list(keywords), program.call_spec.out_spec)

    def ordered(self, call: Given, kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """What has a name goes by its name, at any depth."""
        if isinstance(call, Mapping):
            call = tuple(_by_key(_only(_as_tensors(call), self.names) | {**kwargs}, self.names))
        elif kwargs:
            rest = self.names[min(len(call), len(self.names) - len(self.keywords)) :]
            call = (*call, *_by_key(_only(dict(kwargs), rest), rest))
        ordered: tuple[Any, ...] = _in_order(call, self.structure)
        return ordered


def for_program(
    program: ExportedProgram, inputs: Any, kwargs: Mapping[str, Any] | None = None
) -> list[Call]:
    """Flat calls."""
    signature = Signature.of(program)
    calls = [signature.ordered(call, kwargs or {}) for call in calls_in(inputs)]
    return flat_calls(calls, signature.slots)


def _by_key(given: Mapping[Any, Any], keys: list[Any]) -> list[Any]:
    if set(given) != set(keys):
        raise EttapError(
            f"The model takes the keyword inputs {keys}, not {list(given)}. Give them by those "
            "names."
        )
    return [given[key] for key in keys]


def _in_order(value: Any, exported: Any) -> Any:
    if isinstance(value, Mapping) and isinstance(exported, Mapping):
        value, exported = _by_key(value, list(exported)), list(exported.values())
    is_nested = all(isinstance(each, tuple | list) for each in (value, exported))
    if is_nested and len(value) == len(exported):
        return tuple(map(_in_order, value, exported))
    return value


def _only(named: dict[str, Any], taken: Sequence[str]) -> dict[str, Any]:
    def is_needless(key: str) -> bool:
        value = named[key]
        is_extra = key in _NEUTRAL and key not in taken and isinstance(value, Tensor)
        return is_extra and bool((value == _NEUTRAL[key]).all())

    return {key: value for key, value in named.items() if not is_needless(key)}


def _as_tensors(call: Mapping[str, Any]) -> dict[str, Any]:
    """A tokenizer gives lists, and for one text no batch dimension, unless asked for tensors."""

    def tensor(key: str, value: Any) -> Any:
        if isinstance(value, numpy.ndarray):
            return torch.tensor(value)
        if isinstance(value, list) and (key == "input_ids" or key in _NEUTRAL):
            try:
                return torch.atleast_2d(torch.tensor(value))
            except ValueError as error:
                raise EttapError(
                    f"The rows of {key!r} differ in length. Tokenize with padding=True."
                ) from error
        return value

    return {key: tensor(key, value) for key, value in call.items()}
