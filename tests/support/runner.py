"""A stand-in for a device: executor_runner's flags and files, on the real runtime.

`--misbehave` makes it do what devices do.
"""

import argparse
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in (
    "model_path",
    "inputs",
    "output_file",
    "etdump_path",
    "debug_output_path",
    "misbehave",
):
    parser.add_argument(f"--{flag}")
parser.add_argument("--debug_buffer_size", type=int, default=0)
parser.add_argument("--batch", type=int, help="the first size of each input, if it is dynamic")
flags = parser.parse_args()

if flags.misbehave == "fail":
    sys.exit("adb: no devices found")
if flags.misbehave == "hang":
    time.sleep(600)
if flags.misbehave == "silent":
    sys.exit()

import torch  # noqa: E402
from executorch.runtime import Runtime  # noqa: E402

program = Runtime.get().load_program(
    flags.model_path,
    enable_etdump=bool(flags.etdump_path),
    debug_buffer_size=flags.debug_buffer_size,
)
method, inputs = program.load_method("forward"), []
for index, path in enumerate(flags.inputs.split(",")):
    first, *rest = method.metadata.input_tensor_meta(index).sizes()
    data = torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.float32)
    inputs.append(data.view(flags.batch or first, *rest))
outputs = method.execute(inputs)

if flags.misbehave == "flaky":  # Every second run in this folder.
    marker = Path(flags.model_path).with_name("ran")
    if marker.exists():
        outputs[0].view(-1)[0] += 1
        marker.unlink()
    else:
        marker.touch()
if flags.output_file:
    for index, output in enumerate(outputs):
        data = output.numpy().tobytes()
        Path(f"{flags.output_file}-{index}.bin").write_bytes(
            data[: -4 if flags.misbehave == "short" else None]
        )
if flags.etdump_path:
    program.write_etdump_result_to_file(flags.etdump_path, flags.debug_output_path)
    if flags.misbehave == "short":
        Path(flags.debug_output_path).write_bytes(Path(flags.debug_output_path).read_bytes()[:99])
