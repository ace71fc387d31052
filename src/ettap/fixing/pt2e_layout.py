"""The layout that a PT2E quantizer gives a graph. Its observers are grouped by torchao's code."""

import copy
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ettap import _upstream
from ettap._upstream import pytree
from ettap.etrecord.inputs import Call
from ettap.fixing.fake_quantization import (
    DynamicQuantizer,
    FakeQuantizedGraph,
    FakeQuantizer,
    FloatCast,
    QuantizedWeight,
    Spot,
    StaticQuantizer,
)
from ettap.fixing.layout import Limits, PrecisionConfig, QuantizationLayout, QuantizationPoint
from ettap.model.mending import selector_of
from ettap.model.schemes import Pt2eScheme, key_of
from ettap.passes.annotations import (
    Annotations,
    heads,
    mixed,
    put_on,
    taken_from,
    whole_layers,
    without,
)
from ettap.passes.excluding_quantizer import QuantizerWrapper
from ettap.passes.graph.nodes import is_call, module_of, op_name
from ettap.passes.mixed_quantizer import has_a_range, value_of, with_range
from ettap.passes.recipe import OBSERVERS, with_recipe
from ettap.report.fix_file import Mix, Place, Recipe

_KEPT_OF_A_CALL, _MOST_CALLS = 4096, 32
_TAILS = (0.0, 1e-4, 1e-3, 1e-2)
"""The shares of values that a range may clip, on each side."""


class _Annotating(QuantizerWrapper):
    """A quantizer that lets `prepare_pt2e` fold the graph, and puts no observers into it."""

    def annotate(self, model: GraphModule) -> GraphModule:
        self.annotations = taken_from(model := super().annotate(model))
        return model

    def validate(self, model: GraphModule) -> None:
        pass


class Pt2eLayout(QuantizationLayout):
    """The layout of a model that a PT2E quantizer has annotated."""

    def __init__(self, scheme: Pt2eScheme, probe: list[Call]) -> None:
        """`probe` are some calls of the data that counts."""
        if not scheme.calibrated:
            scheme.calibrate(Mix())
        self._scheme, self._probe = scheme, probe
        self._model = model = scheme.prepared(annotating := _Annotating(scheme.quantizer()))
        self._base, self._finer = annotating.annotations, dict[Node, Any]()
        if name := scheme.backend.finer:
            self._finer = taken_from(scheme.backend.quantizers[name]().annotate(model) or model)
        self._heads, self._nodes = (
            heads(self._base),
            {node.name: node for node in model.graph.nodes},
        )
        own = [head for head in dict.fromkeys(self._heads.values()) if is_call(head)]
        self.layers = {head.name: module_of(head) for head in own}
        self.can_be_finer = frozenset(head.name for head in own if head in self._finer)
        self._of_recipe = cache(self._new_recipe)
        self._of_finer = _upstream.observers_of(put_on(model, self._finer))
        self._spots = set(map(_spot, (*self._of_recipe(Recipe())[1], *self._of_finer)))
        self.network = FakeQuantizedGraph.of(
            model, self._spots | {(value, "") for value, _ in self._spots}
        )
        self._rounders: dict[Any, FakeQuantizer | None] = {}
        self._ranges = cache(self._new_ranges)

    def _new_recipe(self, recipe: Recipe) -> tuple[Annotations, dict[Any, Any]]:
        """Its annotations, and an observer that has seen nothing for each of their places."""
        if recipe.observer:
            self._scheme.calibrate(Mix(recipe=recipe))
        annotations = with_recipe(self._base, recipe.per_channel, recipe.observer)
        return annotations, _upstream.observers_of(put_on(self._model, annotations))

    def switches(self) -> list[dict[str, Any]]:
        def specs(per_channel: bool = False, observer: Any = None) -> list[Any]:
            found = with_recipe(self._base, per_channel, observer).values()
            return [(each.input_qspec_map or {}, each.output_qspec) for each in found]

        every: list[dict[str, Any]] = [{"per_channel": True}, *({"observer": x} for x in OBSERVERS)]
        return [switch for switch in every if specs(**switch) != specs()]

    def sites(self, choice: PrecisionConfig) -> list[QuantizationPoint]:
        finer, in_float = ([self._nodes[n] for n in x] for x in (choice.finer, choice.in_float))
        base, fresh = self._of_recipe(choice.recipe)
        annotations = mixed(base, self._finer, finer)
        annotations = without(annotations, whole_layers(annotations, in_float))
        groups, given = defaultdict[int, list[Any]](list), dict(choice.ranges)
        for place, number in _upstream.observer_groups(put_on(self._model, annotations)).items():
            groups[number].append(place)
        found = []
        for places in groups.values():
            observers = self._of_finer if self._owner(places[0]) in choice.finer else fresh
            if (like := observers.get(places[0])) is None:
                continue
            values = tuple(dict.fromkeys(value_of(place).name for place in places))
            is_free = has_a_range(like) and value_of(places[0]).op != "get_attr"
            limits = next((given[v] for v in values if v in given and is_free), None)
            if (rounder := self._rounder(like, values, limits)) is None:
                continue
            for value in values:
                own = [place for place in places if value_of(place).name == value]
                spots = set(map(_spot, own))
                spots = {(value, "")} if (value, "") in spots else spots
                owners = frozenset(self.layers.keys() & map(self._owner, own))
                found.append(QuantizationPoint(frozenset(spots), rounder, owners, values * is_free))
        return found

    def _owner(self, place: Any) -> str:
        node: Node = place[1] if isinstance(place, tuple) else place
        return self._heads.get(node, node).name

    def _rounder(
        self, like: Any, values: tuple[str, ...], limits: Limits | None
    ) -> FakeQuantizer | None:
        """Recipes share those that they leave alone."""
        settings = ("dtype", "qscheme", "quant_min", "quant_max", "is_dynamic")
        key = type(like), *(getattr(like, name, None) for name in settings), values, limits
        if key not in self._rounders:
            self._rounders[key] = self._new_rounder(like, values, limits)
        return self._rounders[key]

    def _new_rounder(
        self, like: Any, values: tuple[str, ...], limits: Limits | None
    ) -> FakeQuantizer | None:
        """None for what loses nothing worth a search, such as a bias in 32 bits."""
        if like.dtype == torch.int32 and (getattr(like, "quant_max", None) or 2**31) > 2**16:
            return None
        if like.dtype.is_floating_point:
            return None if like.dtype == torch.float32 else FloatCast(like.dtype)
        if getattr(like, "is_dynamic", False):
            return DynamicQuantizer(like.quant_max - like.quant_min, by_row=False)
        if len(values) == 1 and (node := self._nodes[values[0]]).op == "get_attr":
            weight = operator.attrgetter(str(node.target))(self._model).detach()
            return _weight(copy.deepcopy(like), weight)
        known = self._scheme.calibrated.get(key_of(values, like))
        if (observer := with_range(like, *limits) if limits else known) is None:
            observer = copy.deepcopy(like)  # For a group that was split, or a finer layer.
            if has_a_range(like) and (seen := _joined(self._in_calibration, values)):
                observer(torch.cat(seen))
        scale, zero = observer.calculate_qparams()
        if scale.numel() > 1:
            return None
        return StaticQuantizer(float(scale), int(zero), like.quant_min, like.quant_max)

    def ranges_for(self, group: tuple[str, ...]) -> Sequence[Limits]:
        return self._ranges(group)

    def _new_ranges(self, group: tuple[str, ...]) -> Sequence[Limits]:
        if not (seen := _joined(self._in_calibration, group) + _joined(self._in_probe, group)):
            return ()
        ordered = torch.cat(seen).sort().values
        ends = (
            (ordered[n], ordered[-1 - n]) for n in (int(len(ordered) * tail) for tail in _TAILS)
        )
        return list(dict.fromkeys((float(f"{a:.5g}"), float(f"{b:.5g}")) for a, b in ends if a < b))

    @cached_property
    def _in_probe(self) -> dict[str, list[Tensor]]:
        return self._sampled(self._probe)

    @cached_property
    def _in_calibration(self) -> dict[str, list[Tensor]]:
        calls = (pytree.tree_leaves(arguments) for arguments in self._scheme.calibration())
        return self._sampled(itertools.islice(calls, _MOST_CALLS))

    def _sampled(self, calls: Iterable[Call]) -> dict[str, list[Tensor]]:
        """Of each value in each call: its extremes, and some of its elements."""
        found, random = defaultdict[str, list[Tensor]](list), torch.Generator().manual_seed(0)

        def keeper(name: str) -> FakeQuantizer:
            def keep(value: Tensor) -> Tensor:
                if len(flat := value.flatten()) > _KEPT_OF_A_CALL:
                    some = flat[torch.randint(len(flat), [_KEPT_OF_A_CALL], generator=random)]
                    flat = torch.cat([some, torch.stack(flat.aminmax())])
                found[name].append(flat[flat.isfinite()].float())
                return value

            return keep

        names = {value for value, _ in self._spots if self._nodes[value].op != "get_attr"}
        run = self.network.start({(name, ""): keeper(name) for name in names})
        for call in calls:
            run([call])
        return found

    def mix(self, choice: PrecisionConfig) -> Mix:
        used = {value for site in self.sites(choice) for value in site.group}
        ranges = {value: limits for value, limits in sorted(choice.ranges) if value in used}
        return Mix(self._places(choice.in_float), self._places(choice.finer), ranges, choice.recipe)

    def _places(self, layers: frozenset[str]) -> tuple[Place, ...]:
        """By module where that is exact, since the names of nodes change with the model."""
        operators, places = list(filter(is_call, self._model.graph.nodes)), dict[Place, None]()
        for head in (self._nodes[name] for name in self.layers if name in layers):
            module = module_of(head)
            ways = [Place(module), Place(module, op_name(head))] if module else []
            for way in (*ways, Place(node=head.name)):
                taken = selector_of(way).select(operators).nodes & {*self._base, *self._finer}
                if {self._owner(node) for node in taken} <= layers:
                    break
            places[way] = None
        return tuple(places)


def _joined(samples: dict[str, list[Tensor]], values: Sequence[str]) -> list[Tensor]:
    return [part for value in values for part in samples.get(value, ()) if len(part)]


def _spot(place: Any) -> Spot:
    return (place[0].name, place[1].name) if isinstance(place, tuple) else (place.name, "")


def _weight(observer: Any, weight: Tensor) -> QuantizedWeight | None:
    if not weight.is_floating_point() or not weight.numel() or not hasattr(observer, "quant_max"):
        return None
    observer(weight)
    scale, zero = observer.calculate_qparams()
    shape, count = [1] * weight.dim(), scale.numel()
    if blocks := getattr(observer, "block_size", ()):
        shape = [n // b for n, b in zip(weight.shape, blocks, strict=True)]
    elif count > 1:
        shape[observer.ch_axis] = -1
    scale, zero = scale.reshape(shape), zero.reshape(shape)
    for axis, size in enumerate(blocks or ()):
        scale, zero = (x.repeat_interleave(size, axis) for x in (scale, zero))
    steps = ((weight / scale).round() + zero).clamp(observer.quant_min, observer.quant_max)
    bits = (observer.quant_max - observer.quant_min).bit_length()
    return QuantizedWeight(
        ((steps - zero) * scale).to(weight.dtype), weight.numel() * bits // 8 + 4 * count
    )
