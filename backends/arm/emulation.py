"""Arm's emulation layers, which let an ordinary Vulkan driver run VGF."""

import ctypes
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from ettap.errors import NoRuntimeError

_LAYERS = "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation"
_LOADER = "libvulkan.so.1"
_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")
_OWN_PREFIX = Path(sys.prefix, "vulkan")

HINT = (
    "VGF runs on Linux, with executorch 1.6 and a recent Vulkan driver (Mesa 22 is too old). For "
    f"one that needs no GPU, run `micromamba create -p {_OWN_PREFIX} -c conda-forge mesa-lavapipe "
    "libvulkan-loader`. Or pass a runner; or choose tosa, which simulates the same graph."
)
SCRIPT_SET_UP = f"""
if "VK_INSTANCE_LAYERS" not in os.environ:
    import glob

    import emulation_layer

    deploy = os.path.join(emulation_layer.__path__[0], "deploy")
    os.environ["VK_ADD_LAYER_PATH"] = f"{{deploy}}/share/vulkan/explicit_layer.d"
    os.environ["VK_INSTANCE_LAYERS"] = "{_LAYERS}"
    libraries = glob.glob(f"{{deploy}}/lib*/libVkLayer_*.so")
    # Mesa's lavapipe, if this environment has it. Otherwise the system's driver runs it.
    for prefix in (f"{{sys.prefix}}/vulkan", sys.prefix):
        for driver in glob.glob(f"{{prefix}}/share/vulkan/icd.d/lvp_icd*.json"):
            os.environ.setdefault("VK_DRIVER_FILES", driver)
    if driver := os.environ.get("VK_DRIVER_FILES"):
        libraries += glob.glob(driver.partition("/share/")[0] + "/lib/{_LOADER}")
    for library in libraries:
        torch.ops.load_library(library)
"""


def variables() -> dict[str, str]:
    """What the user has set stays: `VK_INSTANCE_LAYERS=` is for a driver that runs VGF itself.

    It is too late for LD_LIBRARY_PATH, but a library that is loaded is found by its name.
    """
    return _for_the_driver() | ({} if "VK_INSTANCE_LAYERS" in os.environ else _for_the_layers())


def _for_the_driver() -> dict[str, str]:
    """The user's choice; or else lavapipe, if this environment has it; or else the system's."""
    given = next(filter(None, map(os.environ.get, _DRIVER_VARIABLES)), "")
    pattern = "share/vulkan/icd.d/lvp_icd*.json"
    own = [file for prefix in (_OWN_PREFIX, Path(sys.prefix)) for file in prefix.glob(pattern)]
    driver = Path(given.split(os.pathsep)[0]) if given else next(iter(own), None)
    _load_loader(driver)
    return {"VK_DRIVER_FILES": str(driver)} if driver and not given else {}


def _load_loader(driver: Path | None) -> None:
    """One that lies beside the driver fits it best."""
    try:
        folder = driver and Path(json.loads(driver.read_bytes())["ICD"]["library_path"]).parent
    except (OSError, ValueError, KeyError) as error:
        raise NoRuntimeError(f"{driver} names no Vulkan driver. {HINT}") from error
    try:
        if driver and folder and (beside := driver.parent / folder / _LOADER).exists():
            torch.ops.load_library(beside)
        else:
            ctypes.CDLL(_LOADER)
    except OSError as error:
        raise NoRuntimeError(f"There is no Vulkan loader ({_LOADER}). {HINT}") from error


def _for_the_layers() -> dict[str, str]:
    package = find_spec("emulation_layer")
    if package is None or package.origin is None:
        raise NoRuntimeError("VGF runs on Arm's emulation layers. Install ettap's `vgf` extra.")
    deploy = Path(package.origin).with_name("deploy")
    for library in deploy.glob("lib*/libVkLayer_*.so"):
        torch.ops.load_library(library)
    folders = str(deploy / "share/vulkan/explicit_layer.d"), os.environ.get("VK_LAYER_PATH")
    return {"VK_LAYER_PATH": os.pathsep.join(filter(None, folders)), "VK_INSTANCE_LAYERS": _LAYERS}
