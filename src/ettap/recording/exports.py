"""The modules behind exported programs, and the float models behind quantized ones."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ettap._upstream import pytree
from ettap.backends import Backend
from ettap.lowering.recorded import (
    Export,
    Pt2eCalibration,
    QuantizationOrigin,
    kept_module,
    kept_program,
)
from ettap.model.exported import buffer_addresses
from ettap.model.schemes import Pt2eScheme, Scheme, WeightScheme
from ettap.passes.graph.qparams import are_among, scales_in
from ettap.recording.hooks import Call

Hook = Callable[[Call, dict[str, Any]], Any]
"""For one event. It may make the call, as often as it likes: that happens only once."""

_MOST_CALIBRATION = 2**30
"""Bytes."""


class Exports:
    """Follows modules through export and quantization, and keeps what each program came from."""

    def __init__(self) -> None:
        self._seen: list[tuple[Any, Export]] = []
        self._origins = weakref.WeakKeyDictionary[nn.Module, QuantizationOrigin]()
        self._spies: dict[int, Any] = {}
        self._untrained = weakref.WeakKeyDictionary[nn.Module, nn.Module]()
        """The float graph of each model that is prepared for quantization-aware training."""

    def close(self) -> None:
        for spy in self._spies.values():
            spy.remove()

    def hooks(self) -> dict[str, Hook]:
        return {
            "export": self._export,
            "unlift": self._unlift,
            "prepare": self.prepare,
            "prepare_for_training": self._prepare_for_training,
            "convert": self._convert,
            "copy": self._copy,
            "quantize": self.quantize,
        }

    def behind(self, program: ExportedProgram) -> Export:
        return self._known(program) or Export(
            kept_program(program), buffer_addresses=buffer_addresses(program)
        )

    def _known(self, program: ExportedProgram) -> Export | None:
        """A program hands its example inputs on to those that passes make of it."""
        return next((e for key, e in reversed(self._seen) if key is program.example_inputs), None)

    def _origin(self, module: nn.Module) -> QuantizationOrigin | None:
        if module in self._origins:
            return self._origins[module]
        parts = {name: self._origins[m] for name, m in module.named_modules() if m in self._origins}
        twins = {id(module.get_submodule(name)): part.in_float for name, part in parts.items()}
        if not twins or (in_float := kept_module(module, twins)) is None:
            return None
        weights = {name: part.weights[""] for name, part in parts.items() if "" in part.weights}
        return QuantizationOrigin(in_float, weights=weights if len(weights) == len(parts) else {})

    def _export(self, call: Call, arguments: dict[str, Any]) -> Any:
        module, *_ = arguments.values()
        if not isinstance(module, nn.Module):
            return call()
        own = None if isinstance(module, GraphModule) else kept_module(module)
        origin, program = self._origin(module), call()
        settings = {name: arguments[name] for name in ("dynamic_shapes", "strict")}
        export = Export(kept_program(program), own, origin, settings, buffer_addresses(module))
        self._seen.append((program.example_inputs, export))
        return program

    def _unlift(self, call: Call, arguments: dict[str, Any]) -> None:
        if (export := self._known(arguments["self"])) and export.origin:
            self._origins[call()] = export.origin

    def prepare(self, call: Call, arguments: dict[str, Any]) -> None:
        earlier, graph = self._origin(arguments["model"]), kept_module(arguments["model"])
        if graph is None:
            return
        pt2e, size = Pt2eCalibration(graph, arguments["quantizer"]), 0

        def spy(module: nn.Module, *given: Any) -> None:
            nonlocal size
            size += sum(x.nbytes for x in pytree.tree_leaves(given) if isinstance(x, Tensor))
            if pt2e.calibration is None or size > _MOST_CALIBRATION:
                pt2e.calibration = None
            else:
                pt2e.calibration.append(_copied(given))

        self._origins[prepared := call()] = QuantizationOrigin(
            earlier.in_float if earlier else graph, pt2e
        )
        self._spies[id(prepared)] = prepared.register_forward_pre_hook(spy, with_kwargs=True)

    def _prepare_for_training(self, call: Call, arguments: dict[str, Any]) -> None:
        graph = kept_module(arguments["model"])
        self._origins.pop(prepared := call(), None)
        if graph is not None:
            self._untrained[prepared] = graph

    def _copy(self, call: Call, arguments: dict[str, Any]) -> None:
        """Scripts convert a copy, so that they can go on calibrating or training."""
        original = arguments["self"]
        if original in self._untrained:
            self._untrained[call()] = self._untrained[original]
        elif origin := self._origins.get(original):
            is_calibrating = id(original) in self._spies  # The copy's own calls are not seen.
            self._origins[call()] = replace(origin, pt2e=None) if is_calibrating else origin

    def _convert(self, call: Call, arguments: dict[str, Any]) -> None:
        prepared = arguments["model"]
        if spy := self._spies.pop(id(prepared), None):
            spy.remove()
        origin = self._origins.get(prepared)
        if (graph := self._untrained.pop(prepared, None)) is not None:
            # It has no `pt2e`: to quantize it again would lose the ranges that it was trained with.
            trained = _as_trained(graph, prepared)
            origin = None if trained is None else QuantizationOrigin(trained)
        if origin and origin.pt2e:
            origin.pt2e.fold_quantize = arguments["fold_quantize"]
            origin.pt2e.scales = scales_in(call().graph)
        if origin:
            self._origins[call()] = origin

    def quantize(self, call: Call, arguments: dict[str, Any]) -> None:
        """It gives layers other weights, or puts other layers in their place."""

        def layers() -> dict[str, tuple[nn.Module, list[int]]]:
            modules = arguments["model"].named_modules()
            return {name: (m, list(map(id, m.parameters(recurse=False)))) for name, m in modules}

        before, alive = layers(), list(arguments["model"].parameters())
        twins = {
            name: self._origins[layer].in_float if layer in self._origins else kept_module(layer)
            for name, (layer, weights) in before.items()
            if weights and not any(layer.children())
        }
        call()
        for name, (layer, weights) in layers().items():
            if (layer, weights) != before.get(name) and (twin := twins.get(name)) is not None:
                is_swap = layer is before[name][0] and hasattr(layer, "weight")
                made: Any = {"": (name, layer.weight)} if is_swap else {}
                self._origins[layer] = QuantizationOrigin(twin, weights=made)
        del alive  # Until here, no new weight could get the id of an old one.


def _as_trained(graph: nn.Module, prepared: nn.Module) -> nn.Module | None:
    """The float `graph` in eval mode, with the weights and statistics that `prepared` now has."""
    from torchao.quantization.pt2e import move_exported_model_to_eval

    if (trained := kept_module(graph)) is None:
        return None
    learned = prepared.state_dict()
    state = {name: learned[name].clone() for name in trained.state_dict() if name in learned}
    trained.load_state_dict(state, strict=False, assign=True)
    move_exported_model_to_eval(trained)
    return trained


def _copied(arguments: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), arguments)


def scheme_of(export: Export, backend: Backend) -> Scheme | None:
    """If it was seen whole how the exported module was quantized."""

    def exported(module: nn.Module) -> ExportedProgram:
        args, kwargs = _copied(export.program.example_inputs)
        return torch.export.export(module, args, kwargs, **export.settings)

    if (origin := export.origin) is None:
        return None
    if pt2e := origin.pt2e:
        # Qualcomm's flow calibrates on a dummy call, and then copies another graph's scales in.
        is_edited = not are_among(scales_in(export.program.graph), pt2e.scales)
        if is_edited or not (calls := pt2e.calibration):
            return None
        quantizer, fold = pt2e.quantizer, pt2e.fold_quantize
        return Pt2eScheme(
            pt2e.graph, lambda: quantizer, lambda: map(_copied, calls), fold, backend, exported
        )
    weights = {layer: weight for layer, (_, weight) in origin.weights.items()}
    names = {layer: name for layer, (name, _) in origin.weights.items()}
    return WeightScheme(origin.in_float, weights, backend, exported, names) if weights else None
