"""Where a mix of precisions rounds which values."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ettap.fixing.fake_quantization import (
    DynamicQuantizer,
    FakeQuantizedGraph,
    FakeQuantizer,
    QuantizedWeight,
    Spot,
)
from ettap.model.exported import private_copy
from ettap.model.schemes import WeightScheme, group_size_of, in_8_bits, regrouped
from ettap.passes.graph.nodes import is_call, module_of, op_name
from ettap.report.fix_file import Mix, Place, Recipe

Limits = tuple[float, float]
_GROUP_SIZES = (128, 64, 32)
"""XNNPACK takes none below 32."""


@dataclass(frozen=True)
class PrecisionConfig:
    """A candidate mix of precisions, by the names of layers and values."""

    in_float: frozenset[str] = frozenset()
    finer: frozenset[str] = frozenset()
    ranges: frozenset[tuple[str, Limits]] = frozenset()
    recipe: Recipe = Recipe()  # noqa: RUF009

    def with_float(self, layers: frozenset[str]) -> "PrecisionConfig":
        return replace(self, in_float=self.in_float | layers, finer=self.finer - layers)

    def words(self) -> set[str]:
        parts = {"float": self.in_float, "finer": self.finer, "range": self.ranges}
        words = {f"{how} {each}" for how, chosen in parts.items() for each in chosen}
        return words | {f"{name} {value}" for name, value in self.switches.items()}

    @property
    def switches(self) -> dict[str, Any]:
        """The fields of its recipe that are set."""
        return {name: value for name, value in vars(self.recipe).items() if value}

    def switched(self, **fields: Any) -> "PrecisionConfig":
        return replace(self, recipe=replace(self.recipe, **fields))


@dataclass(frozen=True)
class QuantizationPoint:
    """One value, rounded in one way."""

    spots: frozenset[Spot]
    rounder: FakeQuantizer
    owners: frozenset[str] = field(compare=False)
    """The layers that ask for that."""
    group: tuple[str, ...] = field(default=(), compare=False)
    """The values that share its range, if it has one that can be set."""


class QuantizationLayout(ABC):
    """Where a model is rounded under each candidate mix, and what that costs in bytes."""

    network: FakeQuantizedGraph
    layers: Mapping[str, str]
    """The module of each layer that is quantized."""
    can_be_finer: frozenset[str]
    """Those for which there is a step short of float."""

    @abstractmethod
    def sites(self, choice: PrecisionConfig) -> list[QuantizationPoint]: ...

    @abstractmethod
    def mix(self, choice: PrecisionConfig) -> Mix: ...

    @abstractmethod
    def switches(self) -> list[dict[str, Any]]:
        """The changes to the recipe that would alter something, in the order to try them."""

    def ranges_for(self, group: tuple[str, ...]) -> Sequence[Limits]:
        """Those that are worth a try."""
        return ()

    def size(self, sites: Sequence[QuantizationPoint]) -> int:
        """Of all weights, in bytes."""
        held = (x.nbytes for x in self.network.attributes if isinstance(x, torch.Tensor))
        packed = {site.rounder for site in sites if isinstance(site.rounder, QuantizedWeight)}
        return sum(held) + sum(each.size - each.value.nbytes for each in packed)


class WeightLayout(QuantizationLayout):
    """The layout of a model that torchao's `quantize_` has given other weights."""

    def __init__(self, scheme: WeightScheme, program: ExportedProgram) -> None:
        """`program` is the float model's."""
        module: Any = program.module(check_guards=False)
        self._scheme, self._spots = scheme, dict[str, tuple[set[Spot], set[Spot]]]()
        for node in filter(is_call, module.graph.nodes):
            if op_name(node) in ("linear", "embedding") and module_of(node) in scheme.weights:
                weights, inputs = self._spots.setdefault(module_of(node), (set(), set()))
                is_linear, names = op_name(node) == "linear", list(map(str, node.args))
                weights.add((names[is_linear], node.name))
                inputs.update([(names[0], node.name)] * is_linear)
        self.network = FakeQuantizedGraph.of(
            module, {s for pair in self._spots.values() for x in pair for s in x}
        )
        self.layers = {name: name for name in self._spots if name}
        self._weight = cache(self._new_weight)
        self.can_be_finer = frozenset(
            name
            for name in self.layers
            if isinstance(scheme.module.get_submodule(name), nn.Linear)
            if _bits(scheme.weights[name]) < 8
        )

    def sites(self, choice: PrecisionConfig) -> list[QuantizationPoint]:
        left = (name for name in self._spots if name not in choice.in_float)
        return [site for name in left for site in self._of_layer(name, choice)]

    def switches(self) -> list[dict[str, Any]]:
        layers = (
            (self._scheme.module.get_submodule(n), w) for n, w in self._scheme.weights.items()
        )
        largest = max(itertools.starmap(group_size_of, layers))
        return [{"group_size": size} for size in _GROUP_SIZES if size < largest]

    def _new_weight(self, name: str, is_finer: bool, group_size: int | None) -> tuple[Any, bool]:
        """And whether its layer quantizes its input."""
        layer = self._scheme.module.get_submodule(name)
        weight: Any = regrouped(layer, self._scheme.weights[name], group_size)
        weight = in_8_bits(private_copy(layer)).weight if is_finer else weight
        scales = getattr(weight, "scale", torch.empty(0)).numel()
        size = weight.numel() * _bits(weight) // 8 + 2 * scales
        is_dynamic = bool(getattr(weight, "activation_quantization", None))
        return QuantizedWeight(weight.dequantize(), size), is_dynamic

    def _of_layer(self, name: str, choice: PrecisionConfig) -> Iterator[QuantizationPoint]:
        how = (True, None) if name in choice.finer else (False, choice.recipe.group_size)
        (constant, is_dynamic), (weights, inputs) = self._weight(name, *how), self._spots[name]
        owners = frozenset({name} & self.layers.keys())
        yield QuantizationPoint(frozenset(weights), constant, owners)
        if is_dynamic and inputs:
            yield QuantizationPoint(frozenset(inputs), DynamicQuantizer(255, by_row=True), owners)

    def mix(self, choice: PrecisionConfig) -> Mix:
        def places(layers: frozenset[str]) -> tuple[Place, ...]:
            return tuple(Place(name) for name in self.layers if name in layers)

        return Mix(places(choice.in_float), places(choice.finer), recipe=choice.recipe)


def _bits(weight: Any) -> int:
    return int(str(getattr(weight, "target_dtype", "int8")).rpartition("int")[2])
