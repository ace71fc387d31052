"""The check of a quantizer's own passes, which may change the model before anything is rounded.

No number of bits cures that, so it is a fault of a pass and no loss to quantization.
"""

from torch import nn
from torch.fx import GraphModule
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from ettap.eager.interpreter import Interpreter, functional
from ettap.measure.evidence import CallEvidence, Comparison, Run
from ettap.measure.outputs import ExpectedOutputs, worst_sqnr
from ettap.measure.passes import measure_passes
from ettap.model.exported import ExportedModel, private_copy
from ettap.model.schemes import Pt2eScheme
from ettap.noise.constants import SURELY_RIGHT_DB
from ettap.passes.excluding_quantizer import QuantizerWrapper

_WHO = "a pass of the quantizer, before anything is rounded"


def measure_quantizer(scheme: Pt2eScheme, subject: ExportedModel) -> Run:
    """The prepared graph without its observers, held against the float graph."""

    def in_float() -> nn.Module:
        return private_copy(scheme.graph)

    def prepared() -> nn.Module:
        """Made anew, since what a pass leaves in `node.meta` may not bear a copy."""
        wrap = _OnlyItsPasses if scheme.backend.annotates_slowly else QuantizerWrapper
        return _without_observers(scheme.prepared(wrap(scheme.quantizer())))

    before, after = (subject.outputs_of(make()) for make in (in_float, prepared))
    if (sqnr := worst_sqnr(reference=before, actual=after)) >= SURELY_RIGHT_DB:
        calls = (CallEvidence((), (), ()),) * len(subject.calls)
        return Run(calls, Comparison("quantizer", sqnr), SURELY_RIGHT_DB)
    original, changed = (Interpreter(functional(scheme.export(m()))) for m in (in_float, prepared))
    expected = ExpectedOutputs(original, subject.calls)
    return measure_passes(expected, changed, changed.results(subject.calls), "quantizer", _WHO)[0]


class _OnlyItsPasses(QuantizerWrapper):
    """A quantizer that runs another's passes, and annotates nothing."""

    def annotate(self, model: GraphModule) -> GraphModule:
        return model


def _without_observers(prepared: GraphModule) -> nn.Module:
    for node in prepared.graph.find_nodes(op="call_module"):
        if isinstance(prepared.get_submodule(node.target), ObserverBase | FakeQuantizeBase):
            node.replace_all_uses_with(node.args[0])
            prepared.graph.erase_node(node)
    prepared.delete_all_unused_submodules()
    prepared.recompile()
    return prepared
