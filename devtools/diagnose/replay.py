"""Run a graph in PyTorch node by node, so that any value can be read or put in."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node, map_arg

from ettap.devtools.record.inputs import Call
from ettap.errors import EttapError
from ettap.passes.nodes import constant_nodes, is_call, module_of, op_name
from ettap.passes.stretches import is_product

Values = dict[Node, Any]
Visit = Callable[[int, Node, Values], Any]
"""Gives the value of a node in a call, from the values before it."""

HALF_DTYPES = (torch.float16, torch.bfloat16)


def evaluate(node: Node, value_of: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg(node.args, value_of), map_arg(node.kwargs, value_of)
    operator: Any = node.target
    dtype = getattr(args[0], "dtype", None) if args else None
    if dtype in HALF_DTYPES and is_product(node):
        # PyTorch sums these in fp32 too, but many times more slowly on most processors.
        wide = [arg.float() if isinstance(arg, Tensor) else arg for arg in args]
        return operator(*wide, **kwargs).to(dtype)
    return operator(*args, **kwargs)


def functional(program: ExportedProgram) -> ExportedProgram:
    """The program without in-place operators, which would overwrite the values before them."""
    in_place = any(op_name(node).endswith("_") for node in program.graph.nodes)
    return program.run_decompositions({}) if in_place else program


def plainly(call: int, node: Node, values: Values) -> Any:
    return evaluate(node, values.__getitem__)


class Replay:
    """A program's graph and weights. No run changes the weights, the buffers or the inputs."""

    def __init__(self, program: ExportedProgram, zeroed: Collection[str] = ()) -> None:
        """`zeroed` names the buffers that start as zeros, as they do in the runtime."""
        self.program = program
        self.operators: list[Node] = list(filter(is_call, program.graph.nodes))
        self.constants = constant_nodes(program.graph, program.graph_signature)
        self._zeroed = zeroed
        self._results = list(
            zip(
                program.graph.output_node().args[0],
                program.graph_signature.output_specs,
                strict=True,
            )
        )
        self.outputs: list[Any] = [
            node for node, spec in self._results if spec.kind == OutputKind.USER_OUTPUT
        ]

    def run(self, calls: Sequence[Call], visit: Visit = plainly) -> Iterator[Values]:
        """The value of every node, for each call in turn. Mutable buffers carry over."""
        program = self.program
        specs = program.graph_signature.input_specs
        state = {**program.state_dict, **program.constants}
        for spec in specs:
            if spec.kind == InputKind.BUFFER:  # A graph that is not functional writes to them.
                fresh = torch.zeros_like if spec.target in self._zeroed else torch.clone
                state[spec.target] = fresh(state[spec.target])
        for index, call in enumerate(calls):
            given = (value.clone() if isinstance(value, Tensor) else value for value in call)
            values: Values = {
                node: next(given) if spec.kind == InputKind.USER_INPUT else state[spec.target]
                for node, spec in zip(
                    program.graph.find_nodes(op="placeholder"), specs, strict=True
                )
            }
            for node in program.graph.find_nodes(op="get_attr"):
                values[node] = program.graph_module.get_submodule(node.target)
            for node in self.operators:
                try:
                    values[node] = visit(index, node, values)
                except EttapError:
                    raise
                except Exception as error:
                    raise EttapError(
                        f"PyTorch cannot run {node.name} in module {module_of(node)!r} on these "
                        f"inputs: {error}. Check that the model itself runs on them."
                    ) from error
            for node, result in self._results:
                if result.kind == OutputKind.BUFFER_MUTATION:
                    state[result.target] = values[node]
            yield values

    def outputs_in(self, values: Values) -> list[Any]:
        return [values[node] if isinstance(node, Node) else node for node in self.outputs]

    def results(self, calls: Sequence[Call], visit: Visit = plainly) -> list[list[Any]]:
        """The user's outputs of each call."""
        return [
            [out.clone() if isinstance(out, Tensor) else out for out in self.outputs_in(values)]
            for values in self.run(calls, visit)
        ]
