"""The modules behind exported programs, and the float models behind quantized ones."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ettap.devtools.capture.hooks import Hook
from ettap.devtools.capture.recording import Export, kept_module, kept_program

Call = Callable[[], Any]


class Exports:
    def __init__(self) -> None:
        self._seen: list[tuple[Any, Export]] = []
        self._in_float = weakref.WeakKeyDictionary[nn.Module, nn.Module]()

    def hooks(self) -> dict[Any, Hook]:
        from torchao.quantization import quantize_
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        return {
            torch.export.export: self._export,
            ExportedProgram.module: self._unlift,
            prepare_pt2e: self._prepare,
            convert_pt2e: self._convert,
            quantize_: self._quantize,
        }

    def behind(self, program: ExportedProgram) -> Export:
        return self._known(program) or Export(kept_program(program))

    def _known(self, program: ExportedProgram) -> Export | None:
        """A program hands its example inputs on to those that passes make of it."""
        return next((e for key, e in reversed(self._seen) if key is program.example_inputs), None)

    def _float_form(self, module: nn.Module) -> nn.Module | None:
        twins = {
            id(each): self._in_float[each] for each in module.modules() if each in self._in_float
        }
        return kept_module(module, twins) if twins else None

    def _export(self, call: Call, arguments: dict[str, Any]) -> Any:
        module, *_ = arguments.values()
        if not isinstance(module, nn.Module):
            return call()
        own = None if isinstance(module, GraphModule) else kept_module(module)
        in_float, program = self._float_form(module), call()
        settings = {name: arguments[name] for name in ("dynamic_shapes", "strict")}
        export = Export(kept_program(program), own, in_float, settings)
        self._seen.append((program.example_inputs, export))
        return program

    def _unlift(self, call: Call, arguments: dict[str, Any]) -> Any:
        export = self._known(arguments["self"])
        return self._noted(call(), export.float_module if export else None)

    def _prepare(self, call: Call, arguments: dict[str, Any]) -> Any:
        in_float = self._float_form(arguments["model"])
        in_float = kept_module(arguments["model"]) if in_float is None else in_float
        return self._noted(call(), in_float)

    def _convert(self, call: Call, arguments: dict[str, Any]) -> Any:
        return self._noted(call(), self._in_float.get(arguments["model"]))

    def _quantize(self, call: Call, arguments: dict[str, Any]) -> Any:
        """It gives layers other weights, or puts other layers in their place."""

        def layers() -> dict[str, tuple[nn.Module, list[int]]]:
            modules = arguments["model"].named_modules()
            return {name: (m, list(map(id, m.parameters(recurse=False)))) for name, m in modules}

        before, alive = layers(), list(arguments["model"].parameters())
        twins = {
            name: self._in_float[layer] if layer in self._in_float else kept_module(layer)
            for name, (layer, weights) in before.items()
            if weights and not any(layer.children())
        }
        result = call()
        for name, now in layers().items():
            if now != before.get(name):
                self._noted(now[0], twins.get(name))
        del alive  # Until here, no new weight could get the id of an old one.
        return result

    def _noted(self, module: nn.Module, in_float: nn.Module | None) -> nn.Module:
        if in_float is not None:
            self._in_float[module] = in_float
        return module
