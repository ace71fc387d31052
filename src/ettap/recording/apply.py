"""`ettap apply`: the one watcher that does change a lowering."""

from collections.abc import Sequence
from typing import Any

from executorch.exir.backend.partitioner import Partitioner

from ettap.backends import backend_named
from ettap.errors import StageError
from ettap.lowering.recorded import RecordedLowering
from ettap.model.mending import classes_of, digest_of_graph, digest_of_program, mended
from ettap.model.schemes import digest_of_layers, in_8_bits, regrouped, with_mix
from ettap.partitioner_wrappers.relowering import WholeModule
from ettap.recording.exchange import Summary
from ettap.recording.exports import Exports
from ettap.recording.hooks import Call
from ettap.recording.watcher import WatchedProcess, Watcher
from ettap.report.fix_file import FixFile, MixFix, Place
from ettap.targets.runtime import load_kernels


class _Mixer(Exports):
    """Gives each quantization that the fix is for its mix of precisions."""

    def __init__(self, mixes: Sequence[MixFix]) -> None:
        super().__init__()
        self.unused, self._done = list(mixes), set[Place]()
        self._group_size = next(filter(None, (each.mix.recipe.group_size for each in mixes)), None)

    def prepare(self, call: Call, arguments: dict[str, Any]) -> None:
        digest = digest_of_graph(arguments["model"])
        if own := next((each for each in self.unused if each.model == digest), None):
            backend = backend_named(own.backend)
            arguments["quantizer"] = with_mix(arguments["quantizer"], own.mix, backend)
            self.unused.remove(own)

    def quantize(self, call: Call, arguments: dict[str, Any]) -> None:
        """The layers of the fix get their float weights back. It may take several calls."""
        model = arguments["model"]
        meant = [each for each in self.unused if each.model == digest_of_layers(model, each.mix)]
        places = [(each, p) for each in meant for p in (*each.mix.in_float, *each.mix.finer)]
        before = {m: m.weight for m in model.modules() if hasattr(m, "weight")}
        call()
        changed = {layer: layer.weight for layer in before if layer.weight is not before[layer]}
        for layer, quantized in changed.items():
            layer.weight = before[layer]
            layer.weight = regrouped(layer, quantized, self._group_size)
        for each, place in places:
            if (layer := model.get_submodule(place.module)) in changed:
                layer.weight = before[layer]
                vars(layer).pop("extra_repr", None)
                if place in each.mix.finer:
                    in_8_bits(layer)
                self._done.add(place)
        for each in meant:
            if self._done >= {*each.mix.in_float, *each.mix.finer}:
                self.unused.remove(each)


class FixApplier(Watcher):
    """Puts a saved fix into the lowering that it is for. If it does not fit, the command ends."""

    def __init__(
        self, fix: FixFile, inherited: Exports | None = None, process: WatchedProcess | None = None
    ) -> None:
        self._fix, self._refusal = fix, ""
        self._mixer = inherited if isinstance(inherited, _Mixer) else _Mixer(fix.mixes)
        super().__init__(self._mixer, process)

    def partitioner_for(self, number: int, method: str, given: Partitioner) -> Partitioner:
        if number != self._fix.lowering or (own := self._fix.methods.get(method)) is None:
            return given
        if own.change.off:
            load_kernels()
        return mended(given, own.change)

    def shown(self, recording: RecordedLowering) -> None:
        if self._is_meant(recording) and self._mixer.unused:
            self._refuse("The model that is quantized has changed since the fix was made.")
        for name, own in self._fix.methods.items() if self._is_meant(recording) else ():
            if name not in recording.edges:
                self._refuse(f"The fix is for a method {name!r}, which this model does not have.")
            if digest_of_graph(recording.edges[name].graph_module) != own.graph:
                self._refuse(f"The graph of {name} has changed since the fix was made.")

    def emitting(self, recording: RecordedLowering) -> None:
        for name, own in self._fix.methods.items() if self._is_meant(recording) else ():
            if any(isinstance(each, WholeModule) for each in recording.partitioners(name)):
                self._refuse(
                    "The command lowers its whole module with to_backend, so no layer can be kept "
                    "off the delegate. Lower it with a partitioner."
                )
            used = classes_of(recording.partitioners(name))
            if used[: len(own.partitioners)] != own.partitioners:
                self._refuse(
                    f"The fix is for {' and '.join(own.partitioners)}, and {name} is lowered with "
                    f"{' and '.join(used) or 'no partitioner'}."
                )
        if self.trouble:
            self._refuse(f"The fix cannot be applied ({self.trouble}).")

    def summary(self) -> Summary:
        outcomes = (
            each.outcome for each in self.lowerings() if self._is_meant(each) and each.outcome
        )
        made = [
            None if isinstance(each, StageError) else digest_of_program(each) for each in outcomes
        ]
        return Summary(self._refusal, mended=made)

    def _is_meant(self, recording: RecordedLowering) -> bool:
        return recording.number == self._fix.lowering

    def _refuse(self, reason: str) -> None:
        """No `except Exception` of the script's catches this."""
        self._refusal = reason
        raise SystemExit(2)
