"""The backends that lower here, or with their maker's SDK, and run only on another machine.

They have the generic fusion rules, and their float type is measured on a run.
"""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ettap._processes import line_of
from ettap.backends.base import Backend
from ettap.backends.generic import generic_backend
from ettap.backends.vulkan import VULKAN
from ettap.backends.xnnpack import XNNPACK
from ettap.errors import EttapError, first_line


def _imported(title: str, name: str) -> Any:
    """`name` is `module:attribute` below `executorch.backends`."""
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(f"executorch.backends.{module}"), attribute)
    except (ImportError, RuntimeError) as error:
        raise EttapError(f"{title} cannot lower here. {_what_is_missing(module, error)}") from error


def _what_is_missing(module: str, error: Exception) -> str:
    backends = find_spec("executorch.backends")
    folders = backends.submodule_search_locations if backends and module == "mlx" else None
    for generator in (Path(each, "mlx/serialization/generate.py") for each in folders or ()):
        if generator.exists() and not generator.with_name("mlx_graph_schema.py").exists():
            command = line_of(["python", str(generator)])
            return (
                f"This wheel lacks its generated files. Run `{command}` once. "
                "It ends with an error about a C++ template, which lowering does not need."
            )
    return f"Its partitioner does not import ({first_line(error)}). Install its SDK."


def _plain(title: str, name: str, quantized: bool) -> Any:
    return _imported(title, name)()


def _by_inductor(title: str, name: str, backend: str, quantized: bool) -> Any:
    """AOTInductor names its library after the method."""
    spec = _imported(title, backend).generate_method_name_compile_spec("forward")
    return _imported(title, name)([spec])


def _elsewhere(
    name: str,
    title: str,
    backend_id: str,
    partitioner: str,
    runner: str,
    make: Callable[..., Any] | None = _plain,
) -> Backend:
    """Without `make`, its partitioner needs settings that only the user knows."""
    return replace(
        generic_backend(backend_id),
        name=name,
        title=title,
        partitioner=make and partial(make, title, partitioner),
        partitioner_class=partitioner.partition(":")[2],
        quantizers=XNNPACK.quantizers,  # As for any backend that ettap knows none of.
        group_sizes=XNNPACK.group_sizes,
        runtime_hint=f"Pass a runner that {runner}.",
    )


def _with_inductor(backend: str) -> Callable[..., Any]:
    return lambda title, name, quantized: _by_inductor(title, name, backend, quantized)


_ON_A_MAC = "was built with it on a Mac"
MLX = _elsewhere("mlx", "MLX", "MLXBackend", "mlx:MLXPartitioner", _ON_A_MAC)
METAL = _elsewhere(
    "metal",
    "Metal",
    "MetalBackend",
    "apple.metal.metal_partitioner:MetalPartitioner",
    _ON_A_MAC,
    _with_inductor("apple.metal.metal_backend:MetalBackend"),
)
CUDA = _elsewhere(
    "cuda",
    "CUDA",
    "CudaBackend",
    "cuda.cuda_partitioner:CudaPartitioner",
    "reaches an NVIDIA GPU",
    _with_inductor("cuda.cuda_backend:CudaBackend"),
)
CPU = _elsewhere(
    "cpu", "cpu", "CpuBackend", "cpu.partitioner:CPUPartitioner", "was built with its providers"
)
NATIVE = replace(
    _elsewhere(
        "native",
        "Native",
        "NativeBackend",
        "native.partitioner:NativePartitioner",
        "was built with it",
    ),
    compile_config=lambda: _imported("Native", "native:get_default_compile_config")(),
)
# It writes Vulkan's payload under Vulkan's id, and so has its fusions. Its kernels are its own.
WEBGPU = replace(
    _elsewhere(
        "webgpu",
        "WebGPU",
        "WebGPUBackend",
        "webgpu.partitioner:WebGPUPartitioner",
        "was built with EXECUTORCH_BUILD_WEBGPU=ON",
    ),
    registered_as=VULKAN.backend_id,
    fusion=VULKAN.fusion,
    read_payload=VULKAN.read_payload,
)
_ON_A_DEVICE = "reaches a device with that NPU"
ELSEWHERE = (
    *(MLX, METAL, CUDA, CPU, NATIVE, WEBGPU),
    _elsewhere("nxp", "NXP Neutron", "NeutronBackend", ":NeutronPartitioner", _ON_A_DEVICE, None),
    _elsewhere("samsung", "Samsung Exynos", "EnnBackend", ":EnnPartitioner", _ON_A_DEVICE, None),
    _elsewhere(
        "mediatek", "MediaTek", "NeuropilotBackend", ":NeuropilotPartitioner", _ON_A_DEVICE, None
    ),
)
