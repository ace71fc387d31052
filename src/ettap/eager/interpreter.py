"""Run a graph in PyTorch node by node, so that any value can be read or put in."""

from collections.abc import (
    Callable,
    Collection,
    Container,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node, map_arg

from ettap import _upstream
from ettap.eager.dequantize import SPED_UP, dequantized
from ettap.errors import EttapError
from ettap.etrecord.inputs import Call, inputs_and_outputs
from ettap.passes.graph.nodes import (
    all_operators,
    constant_nodes,
    is_call,
    is_quantization,
    module_of,
    op_name,
)
from ettap.passes.graph.stretches import is_product

Values = dict[Node, Any]
Step = Callable[[Node, Mapping[Node, Any]], Any]
"""Gives the value of a node, from the values before it."""
Visit = Callable[[int, Node, Mapping[Node, Any]], Any]
"""A step that is told the number of the call too."""

_IF_QUANTIZED = (
    " If it does in float, quantization has spoiled an index or a size: keep the layers that "
    "compute it in float, as ettap.ExcludingQuantizer does."
)
HALF_DTYPES = (torch.float16, torch.bfloat16)
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32)


def evaluate(node: Node, values: Mapping[Node, Any]) -> Any:
    args, kwargs = map_arg(node.args, values.__getitem__), map_arg(node.kwargs, values.__getitem__)
    operator: Any = node.target
    dtype = getattr(args[0], "dtype", None) if args else None
    if dtype in HALF_DTYPES and is_product(node):
        # PyTorch sums these in fp32 too, but many times more slowly on most processors.
        args, kwargs = _upstream.pytree.tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return operator(*args, **kwargs).to(dtype)
    is_static = dtype in _INTEGERS and op_name(node) in SPED_UP
    found = dequantized(op_name(node), args, kwargs) if is_static else None
    return operator(*args, **kwargs) if found is None else found


def interpret(
    nodes: Iterable[Node], values: MutableMapping[Node, Any], step: Step = evaluate
) -> None:
    """The one loop: add each node's value to `values`. `step` is the one place to step in."""
    for node in nodes:
        values[node] = step(node, values)


def _has_in_place_operators(program: ExportedProgram) -> bool:
    return any(_upstream.mutates(node.target) for node in all_operators(program.graph_module))


def functional(program: ExportedProgram) -> ExportedProgram:
    """The program without in-place operators, which would overwrite the values before them."""
    return program.run_decompositions({}) if _has_in_place_operators(program) else program


def plainly(call: int, node: Node, values: Mapping[Node, Any]) -> Any:
    return evaluate(node, values)


class Interpreter:
    """A program's graph and weights. No run changes the weights, the buffers or the inputs."""

    def __init__(self, program: ExportedProgram, zeroed: Collection[str] = ()) -> None:
        """`zeroed` names the buffers that start as zeros, as they do in the runtime."""
        self.program = program
        self.operators: list[Node] = list(filter(is_call, program.graph.nodes))
        self.constants = constant_nodes(program.graph, program.graph_signature)
        self._zeroed = zeroed
        signature = program.graph_signature
        self._placeholders = list(
            zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
        )
        self.inputs, self.outputs = inputs_and_outputs(program)
        results = list(
            zip(program.graph.output_node().args[0], signature.output_specs, strict=True)
        )
        holders = {spec.target: node for node, spec in self._placeholders}
        self.mutable: dict[str, tuple[Node, Node]] = {
            spec.target: (holders[spec.target], node)
            for node, spec in results
            if spec.kind == OutputKind.BUFFER_MUTATION
        }
        """Each mutable buffer's placeholder, and the node that holds its next contents."""
        self._input_names = {node.name: f"input {i}" for i, node in enumerate(self.inputs)}
        self.written_inputs: dict[str, Node] = {
            self._input_names[spec.target]: node
            for node, spec in results
            if spec.kind == OutputKind.USER_INPUT_MUTATION
        }
        """The node that holds the new contents of each input that is written to: "input 0"."""
        self.writes = {name: update for name, (_, update) in self.mutable.items()}
        self.writes |= self.written_inputs

    @cached_property
    def _last_readers(self) -> dict[Node, list[Node]]:
        """For each operator, the values that nothing needs after it."""
        last = {n: node for node in self.operators for n in node.all_input_nodes}
        returned = set(self.program.graph.output_node().all_input_nodes)
        found: dict[Node, list[Node]] = {}
        for value, reader in last.items():
            if is_call(value) and value not in returned:
                found.setdefault(reader, []).append(value)
        return found

    def initial_state(self) -> dict[Node, Tensor]:
        stored = {**self.program.state_dict, **self.program.constants}
        return {
            node: torch.zeros_like(stored[name]) if name in self._zeroed else stored[name]
            for name, (node, _) in self.mutable.items()
        }

    def given(self, call: Call) -> Values:
        """The values that no operator makes. Mutable buffers have their stored contents."""
        stored, inputs = {**self.program.state_dict, **self.program.constants}, iter(call)
        values = {
            node: next(inputs) if spec.kind == InputKind.USER_INPUT else stored[spec.target]
            for node, spec in self._placeholders
        }
        for node in self.program.graph.find_nodes(op="get_attr"):
            values[node] = self.program.graph_module.get_submodule(node.target)
        return values

    def run(
        self, calls: Iterable[Call], visit: Visit = plainly, keep: Container[Node] = ()
    ) -> Iterator[Values]:
        """The inputs, the outputs and `keep`, for each call in turn. Mutable buffers carry over."""
        state = self.initial_state()
        if _has_in_place_operators(self.program):  # Those write to inputs and buffers themselves.
            calls = ([v.clone() if isinstance(v, Tensor) else v for v in call] for call in calls)
            stored = self.given([None] * len(self.inputs)) | state
            buffers = (node for node, spec in self._placeholders if spec.kind == InputKind.BUFFER)
            state = {node: stored[node].clone() for node in buffers}

        def step(index: int, node: Node, values: Any) -> Any:
            try:
                result = visit(index, node, values)
            except EttapError:
                raise
            except Exception as error:
                hint = _IF_QUANTIZED * any(map(is_quantization, self.operators))
                raise EttapError(
                    f"PyTorch cannot run {node.name} in module {module_of(node)!r} on these "
                    f"inputs: {error}. Check that the model itself runs on them.{hint}"
                ) from error
            for spent in self._last_readers.get(node, ()):
                if spent not in keep:
                    del values[spent]
            return result

        for index, call in enumerate(calls):
            values = self.given(call) | state
            interpret(self.operators, values, partial(step, index))
            state |= {buffer: values[update] for buffer, update in self.mutable.values()}
            yield values

    def outputs_in(self, values: Values) -> list[Any]:
        outputs = (values[node] if isinstance(node, Node) else node for node in self.outputs)
        return [out.clone() if isinstance(out, Tensor) else out for out in outputs]

    def held_in(self, values: Values, names: Iterable[str]) -> list[Tensor]:
        """What these buffers and inputs hold after a call, written in place or not."""
        holders = {self._input_names.get(n.name, spec.target): n for n, spec in self._placeholders}
        return [values[self.writes.get(name) or holders[name]].clone() for name in names]

    def own(self, results: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        """Without the updated inputs, which the runtime returns ahead of a method's outputs."""
        return [call[len(call) - len(self.outputs) :] for call in results]

    def results(self, calls: Sequence[Call], visit: Visit = plainly) -> list[list[Any]]:
        """The user's outputs of each call."""
        return list(map(self.outputs_in, self.run(calls, visit)))

    def results_and_state(self, calls: Sequence[Call], visit: Visit = plainly) -> list[list[Any]]:
        """The same; and as one more entry, all that the last call has written to."""
        results, values = [], {}
        for values in self.run(calls, visit):
            results.append(self.outputs_in(values))
        return [*results, self.held_in(values, self.writes)]
