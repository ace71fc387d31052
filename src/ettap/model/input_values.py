"""What a file of inputs holds, and the conversions that make its values what a model takes."""

import zipfile
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ettap._files import existing
from ettap.errors import EttapError, first_line
from ettap.etrecord.inputs import Slot, in_layout
from ettap.targets.raw import from_bytes

TENSORS = (".pt", ".pth", ".npy", ".npz", ".safetensors")
RAW = (".bin", ".raw")
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
SUFFIXES = (*TENSORS, *RAW, *PICTURES)
_TOKENIZERS_OWN = ("transformers.tokenization_utils_base.BatchEncoding", "tokenizers.Encoding")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}

Tell = Callable[[str], None]
"""Is given a sentence for the report, on each conversion."""


@dataclass(frozen=True)
class Undecoded:
    """A picture or bare bytes, which only the input that they are for can make a tensor of."""

    path: Path


class _Tokens(UserDict[str, Any]):
    """A stand-in for a tokenizer's classes, so that its saved output is read as plain data."""

    def __setstate__(self, state: Any) -> None:
        self.data = state.get("data", {}) if isinstance(state, dict) else {}


def read_file(path: Path) -> Any:
    """Tensors, in whatever lists and dicts they were saved; or an `Undecoded`."""
    if (suffix := path.suffix.lower()) in (*RAW, *PICTURES):
        return Undecoded(existing(path, "inputs file"))
    file = existing(path, "inputs file", kinds=["tensors", "script"])
    if suffix not in TENSORS:
        raise EttapError(f"{str(path)!r} is no inputs file. Give one of: {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        if suffix in (".pt", ".pth"):
            with torch.serialization.safe_globals([(_Tokens, name) for name in _TOKENIZERS_OWN]):
                is_mapped = zipfile.is_zipfile(file)
                return torch.load(file, weights_only=True, map_location="cpu", mmap=is_mapped)
        loaded = numpy.load(file, "c", allow_pickle=False)
        if isinstance(loaded, numpy.ndarray):
            return _from_numpy(loaded)
        with loaded:
            return {name: _from_numpy(array) for name, array in loaded.items()}
    except Exception as error:
        raise EttapError(
            f"{str(path)!r} cannot be read as a {suffix} file of tensors. It may be cut short, "
            "or hold Python objects, which are not loaded because they can run code. Save plain "
            "tensors again."
        ) from error


def _from_numpy(array: Any) -> Tensor:
    """Fortran order and byte order are how NumPy stored the array, and no wish of the user's."""
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))


def converted(value: Any, slot: Slot | None, tell: Tell) -> Any:
    """With the slot's dtype, and its batch axis if that is all that it lacks."""
    if isinstance(value, Undecoded):
        is_raw = value.path.suffix.lower() in RAW
        return _from_raw(value.path, slot) if is_raw else _from_picture(value.path, slot, tell)
    if not (isinstance(value, Tensor) and slot and slot.dtype):
        return value
    if value.dim() == len(slot.sizes) - 1 and 1 in slot.sizes[0]:
        tell(f"Input {slot.name!r} was given a batch axis.")
        value = value[None]
    if value.dtype == slot.dtype:
        return value
    if value.dtype == torch.uint8 and slot.dtype.is_floating_point and value.dim() > 2:
        raise EttapError(
            f"Input {slot.name!r} is uint8, and the model takes {slot.dtype}. That may mean 0 to "
            "255, or 0 to 1. Save it as floats, scaled as your app does, or give the picture."
        )
    cast = value.to(slot.dtype)
    is_rounding = value.is_floating_point() and cast.is_floating_point()
    if not (cast.isinf() == value.isinf() if is_rounding else cast.to(value.dtype) == value).all():
        raise EttapError(
            f"Input {slot.name!r} is {value.dtype}, and has values that the model's {slot.dtype} "
            "cannot hold. Check that it is the right file, or convert it yourself."
        )
    tell(f"Input {slot.name!r} was converted from {value.dtype} to {slot.dtype}.")
    return cast


def _from_raw(path: Path, slot: Slot | None) -> Tensor:
    if slot is None or slot.dtype is None or any(len(size) > 1 for size in slot.sizes):
        raise EttapError(
            f"{str(path)!r} is bare bytes, which need a model with static shapes to be read. "
            "Save the input as .npy."
        )
    shape = [size.start for size in slot.sizes]
    return from_bytes(path.read_bytes(), slot.dtype, shape, slot.dim_order, repr(str(path)))


def _from_picture(path: Path, slot: Slot | None, tell: Tell) -> Tensor:
    """Without a slot it keeps its size."""
    slot = slot or Slot("picture", torch.float32, (range(1, 2), range(3, 4), *[range(2**31)] * 2))
    sizes = slot.sizes[-3:]
    axes = [at for at in (0, 2) if sizes[2:] and len(sizes[at]) == 1 and sizes[at].start in _MODES]
    takes_pixels = slot.dtype and (slot.dtype.is_floating_point or slot.dtype == torch.uint8)
    if not (axes and takes_pixels and slot.dtype and len(slot.sizes) <= 4):
        raise EttapError(
            f"{str(path)!r} is a picture, and input {slot.name!r} is {slot.describe()}, which has "
            "no place for one. Save the input as a tensor."
        )
    is_planar, mode = axes[0] == 0, _MODES[sizes[axes[0]].start]
    height, width = sizes[1:] if is_planar else sizes[:2]
    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
            picture = Image.fromarray((numpy.asarray(picture) >> 8).astype(numpy.uint8))
        picture = picture.convert(mode)
    except Exception as error:
        raise EttapError(
            f"{str(path)!r} cannot be read as a picture ({first_line(error)}). Save it again."
        ) from error
    own = zip(picture.size, (width, height), strict=True)
    across, down = (min(max(size, allowed.start), allowed.stop - 1) for size, allowed in own)
    steps = [mode if mode != "L" else "grey"]
    if (across, down) != picture.size:
        picture = ImageOps.fit(picture, (across, down), Image.Resampling.BILINEAR)
        steps.append(f"resized and cropped about the centre to {across}x{down}")
    pixels = torch.atleast_3d(torch.from_numpy(numpy.array(picture)))
    pixels = pixels.permute(2, 0, 1) if is_planar else pixels
    pixels = (pixels / 255).to(slot.dtype) if slot.dtype.is_floating_point else pixels
    steps.append("scaled to 0..1" if slot.dtype.is_floating_point else "left at 0..255")
    tell(
        f"Pictures were read as {', '.join(steps)}, and not normalized. If the model expects a "
        "mean and a deviation to be taken out, save tensors from your own preprocessing."
    )
    pixels = pixels[None] if len(slot.sizes) == 4 else pixels
    return in_layout(pixels, slot.dim_order or range(pixels.dim()))
