"""The arguments and options that commands share."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Files = list[Path] | None
Model = Annotated[
    str | None,
    Argument(
        help="A .pt2, or package.module:factory that returns (model, inputs[, options]). Or end "
        "with `-- python export.py`, or any other command that lowers a model."
    ),
]
Lowering = Annotated[int | None, Option(help="Which of the command's lowerings, counted from 1.")]
Prompt = Annotated[str | None, Option(help="For a language model: the text to go on from.")]
Tokenizer = Annotated[
    str | None, Option(help="For --prompt: its tokenizer's file, folder or Hugging Face name.")
]
NewTokens = Annotated[int | None, Option(help="How many tokens follow --prompt. 8 by default.")]
BackendName = Annotated[
    str | None,
    Option(help="xnnpack (the default), qnn, openvino, coreml, vulkan, vgf, tosa or ethos-u."),
]
Chip = Annotated[
    str | None, Option(help="What qnn or ethos-u compiles for, such as SM8750 or ethos-u85-256.")
]
Inputs = Annotated[
    Files,
    Option(
        help="A .pt, .npy, .npz, .safetensors or raw .bin file. Repeat it for more inputs or calls."
    ),
]
Quantize = Annotated[str | None, Option(help="Quantize first: int8, dynamic_int8 or 8da4w.")]
Calibration = Annotated[Files, Option(help="Inputs that calibrate --quantize: files, or a folder.")]
Reference = Annotated[
    str | None, Option(help="The float model of a quantized one: a .pt2 or a factory.")
]
Runner = Annotated[
    str | None,
    Option(
        help="An ettap_runner, executor_runner or qnn_executor_runner. Or a command that runs "
        "{pte} on {inputs}, and writes {output}-N.bin."
    ),
]
Device = Annotated[str | None, Option(help="adb or adb:SERIAL: run the runner on that phone.")]
TapBudget = Annotated[
    float | None,
    Option(min=0, max=2**30, help="The most MiB of observed values in a call. 512 by default."),
]
Simulate = Annotated[
    bool | None,
    Option(help="Evaluate the converted program. The default, where its runtime is missing."),
]
Timeout = Annotated[float | None, Option(help="The most seconds for one run, or one trial.")]
Precision = Annotated[
    str | None,
    Option(help="What the delegates compute in, if ettap cannot tell: fp32, fp16 or bf16."),
]
Etdump = Annotated[Path | None, Option(help="The run's ETDump.")]
DebugBuffer = Annotated[Path | None, Option(help="The run's debug buffer.")]
RunFile = Annotated[
    Path | None, Option(help="In place of those two: the file with its outputs and taps.")
]
Json = Annotated[Path | None, Option("--json", help="Also write the whole report to this file.")]
Html = Annotated[Path | None, Option(help="Also write it as a page that works offline.")]
Csv = Annotated[Path | None, Option(help="Also write its rows as CSV.")]
Markdown = Annotated[Path | None, Option(help="Also write it as Markdown.")]
Overlay = Annotated[Path | None, Option(help="A folder for Model Explorer's graph and colours.")]
Method = Annotated[str | None, Option(help="The one method to work on.")]
Metric = Annotated[
    str | None,
    Option(help="sqnr, cosine, top1, kl, or package.module:function of (reference, actual)."),
]
Samples = Annotated[Files, Option(help="A folder or file of inputs that --metric is taken over.")]
Evaluate = Annotated[
    str | None, Option(help="package.module:function that scores a callable which is the model.")
]
MaxDrop = Annotated[float | None, Option(help="How far the score may lie below the float model's.")]
Workers = Annotated[int | None, Option(help="How many trials run at once.")]
Dask = Annotated[str | None, Option(help="The address of a Dask scheduler of yours.")]
Journal = Annotated[Path | None, Option(help="Keep the finished trials in this file.")]
MinScore = Annotated[float | None, Option(help="The least score of --metric that passes.")]
Atol = Annotated[float | None, Option(help="Absolute tolerance that the outputs must meet.")]
Rtol = Annotated[float | None, Option(help="Relative tolerance that the outputs must meet.")]
Cache = Annotated[
    bool | None, Option(help="Use and keep builds in the user's cache. On by default.")
]
AllRows = Annotated[bool, Option("--all-rows", help="Print every observed value.")]
Force = Annotated[bool, Option("--force", help="Replace files that exist.")]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Show upstream's warnings, and tracebacks.")
]


def is_reference_to_code(name: str) -> bool:
    module_name, _, attribute = name.rpartition(":")
    return bool(module_name) and attribute.isidentifier() and not os.path.exists(name)
