"""A small graph as Python source, weights and inputs included, for a bug report."""

import math
import operator
import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from ettap import _upstream
from ettap.eager.metrics import as_real
from ettap.passes.graph.nodes import is_call, op_name

_LONGEST = 20_000
"""Characters. An issue on GitHub takes about three times as many."""
_INSTALLED = ("aten", "quantized_decomposed", "torchao", "dim_order_ops")
_SIZES_WRITTEN_OUT = (0, 16, 256, 2048)


class _NotWritableError(Exception):
    """A graph has something that cannot be written as Python source."""


def sources(program: ExportedProgram) -> list[str]:
    """Each defines `model` and `inputs`. The first draws all tensors, and the last the fewest.

    None of the user's text goes into them.
    """
    try:
        found = dict.fromkeys(_source(program, most) for most in _SIZES_WRITTEN_OUT)
    except _NotWritableError:
        return []
    return [source for source in found if len(source) <= _LONGEST]


def program_of(source: str) -> ExportedProgram:
    names: dict[str, Any] = {"torch": torch}
    with torch.random.fork_rng(devices=[]):
        exec(source, names)
    return torch.export.export(names["model"], names["inputs"])


def _source(program: ExportedProgram, most: int) -> str:
    stored, examples = {**program.state_dict, **program.constants}, iter(program.example_inputs[0])
    names, weights, inputs = dict[Node, str](), list[str](), dict[str, str]()
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            names[node] = f"x{len(inputs)}"
            inputs[names[node]] = _tensor(next(examples), most)
        elif node.users:
            names[node] = f"self.{(name := f'w{len(weights)}')}"
            weights.append(f'self.register_buffer("{name}", {_tensor(stored[spec.target], most)})')
    body: list[str] = []
    for node in filter(is_call, program.graph.nodes):
        if op_name(node).startswith("_assert"):
            continue
        names[node] = f"y{len(body)}"
        body.append(f"{names[node]} = {_call(node, names.__getitem__)}")
    body.append(f"return {_value(program.graph.output_node().args[0], names.__getitem__)}")

    def method(head: str, lines: list[str]) -> str:
        return f"    def {head}:\n" + "".join(_wrapped(line, 8) for line in lines)

    return (
        "class Model(torch.nn.Module):\n"
        + (method("__init__(self)", ["super().__init__()", *weights]) + "\n") * bool(weights)
        + method(f"forward({', '.join(['self', *inputs])})", body)
        + "\n\ntorch.manual_seed(0)\nmodel = Model().eval()\n"
        + _wrapped(f"inputs = ({''.join(f'{text},' for text in inputs.values())})", 0)
    )


def _wrapped(line: str, indent: int) -> str:
    """Lines are broken only behind commas, and so inside brackets."""
    kept = line.replace(" ", "\0").replace(",\0", ", ")
    indents: Any = {"initial_indent": " " * indent, "subsequent_indent": " " * (indent + 4)}
    text = textwrap.fill(kept, 100, break_long_words=False, break_on_hyphens=False, **indents)
    return text.replace("\0", " ") + "\n"


def _call(node: Node, name_of: Callable[[Node], str]) -> str:
    args = [_value(arg, name_of) for arg in node.args]
    if node.target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    if (_upstream.qualified_name(node.target) or "").partition("::")[0] not in _INSTALLED:
        raise _NotWritableError
    args += [f"{key}={_value(arg, name_of)}" for key, arg in node.kwargs.items()]
    return f"torch.ops.{node.target}({', '.join(args)})"


def _value(value: Any, name_of: Callable[[Node], str] = str) -> str:
    if isinstance(value, Node):
        if value.op == "get_attr":
            raise _NotWritableError
        return name_of(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_value(item, name_of) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return {"nan": "torch.nan", "inf": "torch.inf", "-inf": "-torch.inf"}[str(value)]
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(
        value, int | float | str | torch.dtype | torch.memory_format | torch.layout | None
    ):
        return repr(value)
    raise _NotWritableError


def _tensor(tensor: Any, most: int) -> str:
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        raise _NotWritableError
    flat, shape, dtype = tensor.detach().flatten(), list(tensor.shape), tensor.dtype
    typed = "" if dtype == torch.float32 else f", dtype={dtype}"
    if len(flat) and (flat == flat[0]).all():
        text = f"torch.full({shape}, {_numbers(flat[:1])}{typed})"
    elif len(flat) <= most or len(flat) < 2:
        text = f"torch.tensor([{_numbers(flat)}]{typed}).reshape({shape})"
    elif not tensor.is_floating_point():
        text = f"torch.randint({int(flat.min())}, {int(flat.max()) + 1}, {shape}{typed})"
    else:
        size = float(2 ** as_real(flat).nan_to_num(0, 0, 0).square().mean().sqrt().log2().round())
        draw = (
            f"torch.rand({shape}{typed}).add(0.5)"
            if (flat > 0).all()
            else f"torch.randn({shape}{typed})"
        )
        text = draw + f".mul({size!r})" * (size != 1)
    is_last = tensor.dim() == 4 and tensor.dim_order() == (0, 2, 3, 1)
    return text + ".to(memory_format=torch.channels_last)" * is_last


def _numbers(flat: Tensor) -> str:
    """With the fewest digits that give the same bits."""
    if flat.dtype in (torch.float32, torch.float16):
        return ", ".join(_value(float(str(number))) for number in flat.numpy())
    return ", ".join(map(_value, flat.tolist()))
