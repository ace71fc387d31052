"""Inputs as people have them: tuples, keyword arguments, a tokenizer's output, or a list."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import numpy
import torch
from executorch.exir import schema
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap._limits import CALLS
from ettap._upstream import pytree
from ettap.errors import EttapError
from ettap.etrecord.inputs import (
    Call,
    Slot,
    flat_calls,
    slots_of_graph,
    slots_of_plan,
    split_calls,
)

Given = tuple[Any, ...] | Mapping[str, Any]
"""The inputs of one call."""
GivenCalls = Given | Sequence[Given]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# What a tokenizer adds unasked, and the value at which a model that does not take it loses nothing.
TOKENIZERS_EXTRAS = {"attention_mask": 1, "token_type_ids": 0}


def is_by_method(inputs: Any) -> bool:
    """Otherwise a dict holds keyword arguments."""

    def are_calls(value: Any) -> bool:
        calls = value if isinstance(value, list) and value else [value]
        return value is None or all(isinstance(call, tuple | Mapping) for call in calls)

    return isinstance(inputs, Mapping) and all(map(are_calls, inputs.values()))


def calls_in(inputs: Any) -> list[Given]:
    if isinstance(inputs, Mapping):
        return [inputs]
    if not isinstance(inputs, list) or not any(isinstance(c, Mapping | list) for c in inputs):
        return list(split_calls(inputs))
    CALLS.check(len(inputs), "`inputs`")
    given = (tuple(call) if isinstance(call, list) else call for call in inputs)
    return [each for call in given for each in calls_in(call)]


def for_export(module: nn.Module, call: Given, kwargs: Mapping[str, Any]) -> Arguments:
    """A model with one argument may be given that dict or list bare."""
    parameters = inspect.signature(module.forward).parameters
    kinds = {each.kind for each in parameters.values()}
    if not isinstance(call, Mapping):
        is_one_list = len(parameters) == 1 < len(call) and Parameter.VAR_POSITIONAL not in kinds
        return (list(call),) if is_one_list and _runs(module, list(call)) else call, dict(kwargs)
    named = _as_tensors(call)
    if parameters.keys().isdisjoint(named) and takes_dict(module, named, kwargs):
        return (named,), dict(kwargs)
    if Parameter.VAR_KEYWORD not in kinds:
        named = _only(named, list(parameters))
    return (), {**{key: named[key] for key in parameters if key in named}, **named, **kwargs}


def takes_dict(module: nn.Module, given: Mapping[str, Any], kwargs: Mapping[str, Any]) -> bool:
    """Only a call can tell. `module` must be a private copy."""
    return _runs(module, dict(given), **kwargs)


def _runs(module: nn.Module, argument: Any, /, **kwargs: Any) -> bool:
    """Or fails only for a key, and so does take a dict. Its buffers are left as they were."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, ((argument,), kwargs))
    try:
        with torch.no_grad():
            torch.func.functional_call(module, buffers, args, kwargs)
    except Exception as error:
        return isinstance(error, KeyError)
    return True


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

    @staticmethod
    def of_plan(plan: schema.ExecutionPlan) -> "Signature":
        """A .pte knows the keys of dicts and the keywords, and no other name."""
        slots = slots_of_plan(plan)
        places, keywords = list(range(len(slots))), dict[str, Any]()
        with contextlib.suppress(Exception):  # It may name a class that is not imported.
            spec = pytree.treespec_loads(plan.container_meta_type.encoded_inp_str)
            places, keywords = pytree.tree_unflatten(places, spec)
        names = [*map(str, range(len(places))), *keywords]
        return Signature(slots, names, (*places, *keywords.values()), list(keywords), None)

    def calls(self, inputs: Any, kwargs: Mapping[str, Any] | None = None) -> list[Call]:
        """Flat, and checked."""
        calls = [self.ordered(call, kwargs or {}) for call in calls_in(inputs)]
        return flat_calls(calls, self.slots)

    def ordered(self, call: Given, kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """What has a name goes by its name, at any depth."""
        is_dict = [isinstance(each, Mapping) for each in self.structure]
        if isinstance(call, Mapping) and any(is_dict[:1]) and self.names[0] not in call:
            call = (_only(_as_tensors(call), list(self.structure[0])),)
        elif isinstance(call, tuple) and call and isinstance(call[-1], Mapping):
            rest = self.names[len(call) - 1 :]
            if len(call[-1]) > 1 and rest and not is_dict[len(call) - 1]:
                call = (*call[:-1], *_by_key(call[-1], rest))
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
    return Signature.of(program).calls(inputs, kwargs)


def _by_key(given: Mapping[Any, Any], keys: list[Any]) -> list[Any]:
    if set(given) != set(keys):
        raise EttapError(
            f"The model takes the keyword inputs {keys}, not {list(given)}. Give them by those "
            "names, or as a tuple in that order."
        )
    return [given[key] for key in keys]


def _in_order(value: Any, exported: Any) -> Any:
    if isinstance(value, Mapping) and isinstance(exported, Mapping):
        value, exported = _by_key(value, list(exported)), list(exported.values())
    elif isinstance(value, Mapping) and hasattr(exported, "_fields"):
        value = _by_key(value, list(exported._fields))
    is_nested = all(isinstance(each, tuple | list) for each in (value, exported))
    if is_nested and len(value) == len(exported):
        return tuple(map(_in_order, value, exported))
    return value


def _only(named: dict[str, Any], taken: Sequence[str]) -> dict[str, Any]:
    def is_needless(key: str) -> bool:
        value = named[key]
        is_extra = key in TOKENIZERS_EXTRAS and key not in taken and isinstance(value, Tensor)
        return is_extra and bool((value == TOKENIZERS_EXTRAS[key]).all())

    return {key: value for key, value in named.items() if not is_needless(key)}


def _as_tensors(call: Mapping[str, Any]) -> dict[str, Any]:
    """A tokenizer gives lists, and for one text no batch dimension, unless asked for tensors."""

    def tensor(key: str, value: Any) -> Any:
        if isinstance(value, numpy.ndarray):
            return torch.tensor(value)
        if isinstance(value, list) and (key == "input_ids" or key in TOKENIZERS_EXTRAS):
            try:
                return torch.atleast_2d(torch.tensor(value))
            except ValueError as error:
                raise EttapError(
                    f"The rows of {key!r} differ in length. Tokenize with padding=True."
                ) from error
        return value

    return {key: tensor(key, value) for key, value in call.items()}
