"""The MIL program inside a delegate's payload, read as it was shipped."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ettap._files import scratch
from ettap.backends.base import Payload, Step
from ettap.errors import NotSimulatedError

MOVES = {"cast", "identity", "quantize", "dequantize"}
_REFERENCE = b"CMJR"


@dataclass(frozen=True)
class Variable:
    """A value of a MIL program, with its type and shape."""

    name: str
    dtype: str
    """As MIL's schema spells it: FLOAT16, INT32, BOOL."""
    shape: tuple[int | None, ...]
    is_state: bool = False


@dataclass(frozen=True)
class Operation:
    """One operator of a MIL program, with its inputs and outputs."""

    kind: str
    inputs: Mapping[str, Sequence[str]]
    outputs: Sequence[Variable]

    @property
    def reads(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]


@dataclass(frozen=True)
class Function:
    """A MIL function: its inputs, operations and outputs."""

    inputs: Sequence[Variable]
    """In the order of the delegate's arguments, and then the states."""
    operations: Sequence[Operation]
    outputs: Sequence[str]
    constants: Mapping[str, Any]
    """Tensors and strings."""
    features: Mapping[str, Any]
    """The description of each input, which has the shapes that it may take."""


def read_function(
    payload: bytes, named: Callable[[str], bytes], *, weights: bool = True
) -> Function:
    """Methods that share their weights refer to one model, which is among the `named` data."""
    import coremltools
    from executorch.backends.apple.coreml import executorchcoreml

    name = "main"
    if payload.startswith(_REFERENCE):
        reference = json.loads(payload.removeprefix(_REFERENCE))
        name, payload = reference["functionName"], named(reference["key"])
    with scratch() as folder:
        executorchcoreml.unflatten_directory_contents(payload, str(folder))
        (metadata,) = folder.glob("*/metadata.json")
        if not (package := metadata.with_name("model.mlpackage")).exists():
            raise NotSimulatedError("a compiled model; lower with model_type=MODEL")
        order = json.loads(metadata.read_bytes())
        model = coremltools.models.MLModel(str(package), skip_model_load=True)
        function = function_of(model.get_spec(), model.weights_dir if weights else None, name)
    order = order.get("methods", {}).get(name, order)
    by_name = {item.name: item for item in function.inputs}
    inputs = [*map(by_name.pop, order["inputNames"]), *by_name.values()]
    return Function(
        inputs, function.operations, order["outputNames"], function.constants, function.features
    )


def function_of(spec: Any, weights_dir: str | None, name: str = "main") -> Function:
    """coremltools' own loader is not used: it infers values, and fails on some programs."""
    from coremltools.converters.mil.frontend.milproto.load import TranscriptionContext, _load_value

    context, constants, operations = TranscriptionContext(weights_dir), dict[str, Any](), []

    def constant(label: str, value: Any) -> str:
        is_left_out = weights_dir is None and value.HasField("blobFileValue")
        constants[label] = None if is_left_out else _as_tensor(_load_value(context, value))
        return label

    function = spec.mlProgram.functions[name]
    block = function.block_specializations[function.opset]
    for index, op in enumerate(block.operations):
        if op.type == "const":
            constant(op.outputs[0].name, op.attributes["val"])
            continue
        inputs = {
            key: [
                item.name or constant(f"{index}.{key}.{position}", item.value)
                for position, item in enumerate(given.arguments)
            ]
            for key, given in op.inputs.items()
        }
        # Before iOS 18, compressed weights are attributes.
        for key in op.attributes.keys() - {"name"}:
            inputs[key] = [constant(f"{index}.{key}", op.attributes[key])]
        operations.append(Operation(op.type, inputs, list(map(_variable, op.outputs))))
    own = next((f for f in spec.description.functions if f.name == name), spec.description)
    features = {item.name: item.type.multiArrayType for item in own.input}
    variables = list(map(_variable, function.inputs))
    return Function(variables, operations, list(block.outputs), constants, features)


def _variable(named: Any) -> Variable:
    from coremltools.proto.MIL_pb2 import DataType

    is_state = named.type.HasField("stateType")
    tensor = (named.type.stateType.wrappedType if is_state else named.type).tensorType
    shape = tuple(d.constant.size if d.HasField("constant") else None for d in tensor.dimensions)
    return Variable(named.name, DataType.Name(tensor.dataType), shape, is_state)


def _as_tensor(value: Any) -> Any:
    """All floats are held as fp32. Integers of one byte may be weights, and stay small."""
    array = numpy.asarray(value)
    if array.dtype.kind in "UO":
        return array.tolist()
    if array.dtype.kind == "f":
        return torch.from_numpy(array.copy()).float()
    return torch.from_numpy(array.astype(array.dtype.str if array.itemsize == 1 else numpy.int64))


def read_payload(lowered: Any) -> Payload:
    def named(key: str) -> bytes:
        store = lowered.named_data_store_output
        return bytes(store.buffers[store.pte_data[key].buffer_index])

    function = read_function(lowered.processed_bytes, named, weights=False)
    steps = [
        Step(
            op.kind,
            op.inputs.get("x", op.inputs.get("input", [None])),
            [value.name for value in op.outputs],
            op.kind in MOVES,
        )
        for op in function.operations
    ]
    return Payload(steps, function.outputs)
