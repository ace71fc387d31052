"""Other people's export commands, unedited: healthy, then with a planted fault named and mended.

Usage: python -m benchmarks.exporters [--small] [NAME ...]
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

import ettap

_ROOT = Path(__file__).parents[1]
_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "QNN_SDK_ROOT": os.environ.get("QNN_SDK_ROOT", ""),
}
_WITH_A_FAULT = """
import runpy, shutil, sys
from benchmarks.faults import Fault, planted
from ettap.backends import backend_named
backend, module, kind, program, *rest = sys.argv[1:]
backend_named(backend).set_up()
with planted(Fault(module, kind, 0.3, planted=1), backend=backend):  # A fix leaves it no place.
    if rest[:1] == ["-m"]:
        sys.argv = rest[1:]
        runpy.run_module(rest[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = rest if program == "python" else [shutil.which(program), *rest]
        runpy.run_path(sys.argv[0], run_name="__main__")
"""
_ETTAP = [sys.executable, "-m", "ettap"]
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ON_XNNPACK = (
    "model.use_sdpa_with_kv_cache=True",
    *("quantization.qmode=8da4w", "quantization.group_size=32"),
    *("backend.xnnpack.enabled=True", "backend.xnnpack.extended_ops=True"),
)
_STATIC = (
    "model.enable_dynamic_shape=False",
    *("export.max_seq_length=16", "export.max_context_length=16"),
)
ON_AN_NPU = {
    "qnn": (*_STATIC, "backend.qnn.enabled=True"),
    "coreml": (
        *(*_STATIC, "backend.coreml.enabled=True"),
        *("backend.coreml.enable_state=True", "backend.coreml.ios=18"),
    ),
}
_PROMPT = ["--prompt", "The capital of France is", "--new-tokens", "3"]


@dataclass(frozen=True)
class Case:
    command: list[str]
    pte: str
    """A pattern for the file that the command writes."""
    module: str
    """Where the fault is planted."""
    flags: list[str] = field(default_factory=list)
    kind: str = "weight"
    backend: str = "xnnpack"

    def with_the_fault(self) -> "Case":
        planting = [sys.executable, "-c", _WITH_A_FAULT, self.backend, self.module, self.kind]
        return replace(self, command=[*planting, *self.command])

    def recorded(self, folder: Path) -> Path:
        _run(folder, [*_ETTAP, "record", "-o", "m.ettap", "--", *self.command])
        return folder / "m.ettap"

    def diagnosed(self, folder: Path) -> ettap.Report:
        words = [*_ETTAP, "diagnose", "--json", "r.json", *self.flags, "--", *self.command]
        _run(folder, words, (0, 1, 3))
        return ettap.Report.load(folder / "r.json")


@dataclass(frozen=True)
class Result:
    healthy: ettap.Report
    same_bytes: bool | None
    """Whether the command wrote under ettap what it writes alone. None if two plain runs differ."""
    faulty: str
    """What `fix` printed."""
    verified: bool
    applied: bool
    """Whether `apply` made the command write the program that `fix` verified."""
    seconds: tuple[float, float]
    """Of the command alone, and under `diagnose`."""


def _tiny_tokenizer(folder: Path) -> Path:
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?"] * 20 + _PROMPT[1].split()
    vocabulary = {f"w{i}": i for i in range(64) if not 20 <= i < len(words)}
    made = Tokenizer(
        models.WordLevel(vocabulary | {w: i for i, w in enumerate(words) if i >= 20}, "w0")
    )
    made.pre_tokenizer = pre_tokenizers.Whitespace()  # type: ignore[assignment]
    made.save(str(path := folder / "tokenizer.json"))
    return path


def export_llm(
    folder: Path, small: bool, settings: Sequence[str] = _ON_XNNPACK, blocks: int | None = None
) -> Case:
    """SmolLM2-135M, or its first blocks; or if `small`, a tiny Llama."""
    from benchmarks import llama

    if small:
        model = llama.llama(blocks or 1, custom_ops=False, vocab_size=64)
    else:
        model = llama.pretrained(_SMOL, blocks)
    sizes = ("dim", "hidden_dim", "n_heads", "n_kv_heads", "n_layers", "vocab_size", "rope_theta")
    params = {name: getattr(model.params, name) for name in sizes} | {"use_hf_rope": True}  # type: ignore[union-attr]
    (folder / "params.json").write_text(json.dumps(params))
    weights = {k: v for k, v in model.state_dict().items() if "cache" not in k}
    torch.save(weights, folder / "weights.pth")
    command = [
        *("python", "-m", "executorch.extension.llm.export.export_llm"),
        *("base.checkpoint=weights.pth", "base.params=params.json", "export.output_name=llm.pte"),
        *("model.use_kv_cache=True", *settings),
    ]
    flags = [*_PROMPT, "--tokenizer", str(_tiny_tokenizer(folder)) if small else _SMOL]
    return Case(command, "llm.pte", "layers.0.feed_forward.w2", flags, "scale")


def qualcomm_llama(folder: Path, blocks: int = 1) -> Case:
    """Qualcomm's own flow on a tiny Llama: prefill and decode, 16a4w, and an 8-bit cache."""
    import sentencepiece

    export_llm(folder, True, (), blocks)
    params = json.loads((folder / "params.json").read_text())
    (folder / "params.json").write_text(json.dumps(params | {"use_hf_rope": False}))
    sentences = [" ".join(order) for order in itertools.permutations(_PROMPT[1].split())]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_prefix=str(folder / "pieces"),
        vocab_size=40,
        model_type="bpe",
        minloglevel=2,
    )
    turns = [{"messages": [{"role": "user", "content": text}]} for text in sentences[::30]]
    (folder / "calibration.json").write_text(json.dumps(turns))
    (folder / "pieces.bin").touch()
    # It imports torchtune for other models' checkpoints, and that does not import beside torchao.
    (folder / "torchtune/models").mkdir(parents=True)
    for name in ("training.py", "models/convert_weights.py"):
        (folder / "torchtune" / name).write_text("get_mapped_key = FullModelHFCheckpointer = None")
    words = (
        "python -m executorch.examples.qualcomm.oss_scripts.llama.llama --prompt The "
        "--decoder_model stories110m --checkpoint weights.pth --params params.json "
        "--tokenizer_model pieces.model --tokenizer_bin pieces.bin --artifact out "
        "--model_mode hybrid --max_seq_len 32 --prefill_ar_len 8 --calib_samples calibration.json "
        "--soc_model SM8650 --build_folder build-x86 --enable_x86_64 --compile_only"
    )
    flags = [*_PROMPT, "--tokenizer", "pieces.model"]
    return Case(words.split(), "out/*.pte", "layers.0.feed_forward.w1_conv", flags, backend="qnn")


def _optimum(model: str, task: str) -> list[str]:
    flags = ["--model", model, "--task", task, "--recipe", "xnnpack", "--output_dir", "out"]
    return ["optimum-cli", "export", "executorch", *flags]


def optimum_text(folder: Path, small: bool) -> Case:
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    if small:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
        transformers.BertForMaskedLM(config).save_pretrained(name := str(folder / "bert"))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(_tiny_tokenizer(folder))
        )
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    torch.save(tokenizer(_PROMPT[1], return_tensors="pt"), folder / "text.pt")
    module = "bert.encoder.layer.0.output.dense"
    return Case(_optimum(name, "fill-mask"), "out/model.pte", module, ["--inputs", "text.pt"])


def optimum_whisper(folder: Path, small: bool) -> Case:
    import transformers

    name = "openai/whisper-tiny"
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    if small:
        config = model.config
        config.update({"encoder_layers": 1, "decoder_layers": 1, "d_model": 24})
        config.update({"encoder_ffn_dim": 32, "decoder_ffn_dim": 32})
        config.update({"encoder_attention_heads": 1, "decoder_attention_heads": 1})
        model = transformers.WhisperForConditionalGeneration(config).eval()
        for each in (model, features):
            each.save_pretrained(name := str(folder / "whisper"))
    seconds = torch.arange(48000) / 16000
    sound = torch.sin(2 * torch.pi * 220 * seconds * (1 + seconds)) * 0.3
    heard = features(sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        hidden = model.model.encoder(heard).last_hidden_state
        logits = model(heard, decoder_input_ids=torch.tensor([[50258]])).logits
    steps = [(torch.tensor([[t]]), hidden, torch.tensor([i])) for i, t in enumerate((50258, 50259))]
    torch.save({"encoder": (heard,), "text_decoder": steps, "sampler": (logits,)}, folder / "x.pt")
    command = _optimum(name, "automatic-speech-recognition")
    return Case(command, "out/model.pte", "decoder.layers.0.fc2", ["--inputs", "x.pt"])


def ultralytics(folder: Path, small: bool) -> Case:
    """With random weights, which are seeded and saved so that two exports can agree."""
    name = "yolo11n-cls.yaml" if small else "yolo11n.yaml"
    code = (
        "from ultralytics import YOLO, settings; import torch; settings.update({'sync': False}); "
        f"torch.manual_seed(0); YOLO({name!r}).save('yolo.pt')"
    )
    _run(folder, [sys.executable, "-c", code])
    size = 32 if small else 160
    torch.save(torch.rand(1, 3, size, size), folder / "image.pt")
    command = ["yolo", "export", "model=yolo.pt", "format=executorch", f"imgsz={size}"]
    return Case(command, "yolo_executorch_model/*.pte", "model.1.conv", ["--inputs", "image.pt"])


def _script(*lines: str, backend: str = "xnnpack") -> Callable[[Path, bool], Case]:
    def make(folder: Path, small: bool) -> Case:
        model = "tests.support.nets import net" if small else "benchmarks.exporters import net"
        head = ["import torch", f"from {model}", "torch.manual_seed(0)", "model, inputs = net()"]
        tail = "open('model.pte', 'wb').write(program.buffer)"
        (folder / "export.py").write_text("\n".join([*head, *lines, tail]))
        module = "left" if small else "layer2.0.conv1"
        return Case(["python", "export.py"], "model.pte", module, backend=backend)

    return make


def net() -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    from benchmarks import models

    return models.MODELS["resnet18"]()


CASES: dict[str, Callable[[Path, bool], Case]] = {
    "export_llm": export_llm,
    "optimum-text": optimum_text,
    "optimum-whisper": optimum_whisper,
    "ultralytics": ultralytics,
    "recipe": _script(
        "from executorch.backends.xnnpack.recipes import XNNPackRecipeType",
        "from executorch.export import ExportRecipe, export",
        "recipe = ExportRecipe.get_recipe(XNNPackRecipeType.PT2E_INT8_STATIC_PER_CHANNEL)",
        "program = export(model, [inputs], recipe).get_executorch_program_manager()",
    ),
    "to_backend": _script(
        "from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner",
        "from executorch.exir import to_edge",
        "edge = to_edge(torch.export.export(model, inputs)).to_backend(XnnpackPartitioner())",
        "program = edge.to_executorch()",
    ),
    "qnn": _script(
        "from ettap.backends import backend_named",
        "backend_named('qnn').set_up()",
        "from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset",
        "from executorch.backends.qualcomm.utils import utils",
        "options = utils.generate_htp_compiler_spec(use_fp16=True)",
        "specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)",
        "program = utils.to_edge_transform_and_lower_to_qnn(model, inputs, specs).to_executorch()",
        backend="qnn",
    ),
    "coreml": _script(
        "from executorch.backends.apple.coreml.partition import CoreMLPartitioner",
        "from executorch.exir import to_edge_transform_and_lower",
        "exported = torch.export.export(model, inputs)",
        "edge = to_edge_transform_and_lower(exported, partitioner=[CoreMLPartitioner()])",
        "program = edge.to_executorch()",
        backend="coreml",
    ),
}


def environment(folder: Path) -> dict[str, str]:
    (settings := folder / "settings").mkdir(exist_ok=True)
    variables = os.environ | _QUIET | {"YOLO_CONFIG_DIR": str(settings)}
    variables["QNN_SDK_ROOT"] = os.environ.get("QNN_SDK_ROOT", "")  # A set-up may be later.
    variables["PYTHONPATH"] = os.pathsep.join([str(folder), str(_ROOT / "src"), str(_ROOT)])
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return variables


def _run(
    folder: Path, words: list[str], codes: tuple[int, ...] = (0,)
) -> subprocess.CompletedProcess[str]:
    variables = environment(folder)
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode not in codes:
        raise RuntimeError(
            f"{words[-8:]}: {done.returncode}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        )
    return done


def tried(name: str, folder: Path, *, small: bool) -> tuple[Case, Result]:
    os.environ.update(_QUIET)
    torch.manual_seed(0)
    case = CASES[name](folder, small)

    def written(words: list[str], codes: tuple[int, ...] = (0,)) -> tuple[bytes, float]:
        start = time.monotonic()
        _run(folder, words, codes)
        (file,) = folder.glob(case.pte)
        data = file.read_bytes()
        file.unlink()
        return data, time.monotonic() - start

    command = ["--", *case.command]
    alone, plain_time = written(case.command)
    diagnose = [*_ETTAP, "diagnose", "--json", "r.json", *case.flags]
    watched, own_time = written([*diagnose, *command], (0, 1, 3))
    same = watched == alone or (False if written(case.command)[0] == alone else None)

    faulty = case.with_the_fault().command
    flags = ["--save", "fix.json", "--out", "verified.pte", *case.flags]
    written([*_ETTAP, "record", "-o", "faulty.ettap", "--", *faulty])
    fixed = _run(folder, [*_ETTAP, "fix", "faulty.ettap", *flags], (0, 3))
    said = _run(folder, [*_ETTAP, "apply", "fix.json", "--", *faulty]).stderr
    mended = next(folder.glob(case.pte)).read_bytes()
    applied = _is_the_same(mended, (folder / "verified.pte").read_bytes(), is_steady=bool(same))
    applied &= "The program is the one" in said or fixed.returncode != 0
    report = ettap.Report.load(folder / "r.json")
    seconds = plain_time, own_time
    return case, Result(report, same, fixed.stdout, fixed.returncode == 0, applied, seconds)


def _is_the_same(one: bytes, other: bytes, *, is_steady: bool) -> bool:
    """Where an export's bytes change from run to run, its instructions must still agree."""
    from ettap.etrecord.pte import emitted

    def instructions(data: bytes) -> object:
        return [(plan.operators, plan.chains) for plan in emitted(data).execution_plan]

    return one == other if is_steady else instructions(one) == instructions(other)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--small", action="store_true", help="Tiny models with random weights.")
    parser.add_argument("--keep", type=Path, help="A folder for what each case writes.")
    arguments = parser.parse_args()
    for name in arguments.names or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (arguments.keep or Path(scratch)).absolute() / name).mkdir(parents=True)
            _, result = tried(name, folder, small=arguments.small)
        report, (alone, watched) = result.healthy, result.seconds
        print(
            f"{name}: {report.verdict}, {report.fidelity}, {len(report.rows)} rows, "
            f"{watched / alone:.2f} times {alone:.0f} s; same bytes: {result.same_bytes}; "
            f"verified: {result.verified}; applied: {result.applied}"
        )
        lines = (*str(report).splitlines(), *result.faulty.splitlines())
        said = ("FAULTY", "INCON", "  also", "Text:", "FIXED", "NOT", "The fault")
        print("\n".join(f"  {line}" for line in lines if line.startswith(said)), flush=True)


if __name__ == "__main__":
    main()
