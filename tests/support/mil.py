"""Core ML's MIL, replayed in PyTorch in fp32. It checks the wiring, not Apple's numerics."""

import numpy
import torch
from torch.nn import functional as f

from ettap.backends.coreml import mil_function


def padded(x, pad, pad_type, value=0.0):
    assert pad_type in ("custom", "valid")
    top, bottom, left, right = pad if pad_type == "custom" else (0, 0, 0, 0)
    return f.pad(x, (left, right, top, bottom), value=value)


def along(values, axis, like):
    values = torch.as_tensor(values, dtype=torch.float32)
    return (
        values.reshape([-1 if i == axis else 1 for i in range(like.dim())])
        if values.dim()
        else values
    )


def dequantize(input, scale, zero_point=0, axis=None):
    return (input.float() - along(zero_point, axis, input)) * along(scale, axis, input)


def quantize(input, scale, output_dtype, zero_point=0, axis=None):
    limits = numpy.iinfo(output_dtype)
    steps = (input / along(scale, axis, input)).round() + along(zero_point, axis, input)
    return steps.clamp(limits.min, limits.max)


def matmul(x, y, transpose_x, transpose_y):
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


OPS = {
    "cast": lambda x, dtype: x,
    "identity": lambda x: x,
    "relu": lambda x: x.relu(),
    "relu6": lambda x: x.clamp(0, 6),
    "clip": lambda x, alpha, beta: x.clamp(alpha, beta),
    "gelu": lambda x, mode: f.gelu(x, approximate="none" if mode == "EXACT" else "tanh"),
    "softmax": lambda x, axis: x.softmax(axis),
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "matmul": matmul,
    "linear": lambda x, weight, bias=None: f.linear(x, weight, bias),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, perm: x.permute(perm),
    "reduce_mean": lambda x, axes, keep_dims: x.mean(axes, keep_dims),
    "layer_norm": lambda x, axes, gamma, beta, epsilon: f.layer_norm(
        x, gamma.shape, gamma, beta, epsilon
    ),
    "conv": lambda x, weight, strides, pad_type, pad, dilations, groups, bias=None: f.conv2d(
        padded(x, pad, pad_type), weight, bias, strides, 0, dilations, groups
    ),
    "max_pool": lambda x, kernel_sizes, strides, pad_type, pad, ceil_mode: f.max_pool2d(
        padded(x, pad, pad_type, -torch.inf), kernel_sizes, strides, ceil_mode=ceil_mode
    ),
    "quantize": quantize,
    "dequantize": dequantize,
    "constexpr_affine_dequantize": lambda quantized_data, **grid: dequantize(
        quantized_data, **grid
    ),
}


def constant(value):
    array = numpy.asarray(value)
    is_setting = array.ndim == 0 or array.dtype == numpy.int32
    return array.tolist() if is_setting else torch.from_numpy(array.astype(numpy.float32))


def replay_mil(lowered, inputs):
    """The payload's outputs, in the order in which the runtime hands them over."""
    function, metadata = mil_function(lowered)
    values = dict(zip(metadata["inputNames"], inputs, strict=True))
    for op in function.operations:
        (result,) = op.outputs
        if op.op_type == "const":
            values[result.name] = constant(result.val)
        else:
            arguments = {name: values[variable.name] for name, variable in op.inputs.items()}
            values[result.name] = OPS[op.op_type](**arguments)
    return [values[name] for name in metadata["outputNames"]]
