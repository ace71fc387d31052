"""The flags and files by which each kind of runner is told what to do."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ettap.errors import EttapError

Shape = tuple[int, ...]
PROGRAM, DATA, INPUTS, OUTPUTS = "model.pte", "model.ptd", "in", "out"
"""What a runner's folder holds. Only the last comes back from a phone."""

_FIELD = re.compile(r"(?<!\$)\{(\w+)\}")
_FIELDS = (
    *("pte", "inputs", "output", "method", "data", "folder"),
    *("etdump", "debug_buffer", "debug_buffer_size"),
)
_SERVER_MODE = "--server_mode"


@dataclass(frozen=True)
class Input:
    """One input of a call, as a runner is given it."""

    data: Callable[[], bytes]
    value: Shape | int | float | bool | None
    """Of a tensor, its shape."""


@dataclass(frozen=True)
class RunOrder:
    """What a runner is to run: calls in order, on one loaded program of one method."""

    method: str
    calls: Sequence[Sequence[Input]]
    outputs: Sequence[Shape | None]
    """Of the first call: the shape of each tensor, or its upper bound if that is not known."""
    has_data: bool
    debug_buffer_size: int = 0
    libraries: Sequence[str] = ()
    """Backends that the runner is to load."""


@dataclass(frozen=True)
class Launch:
    """How to start a runner. Paths are relative to its folder."""

    words: Sequence[str]
    """Those that follow the user's own; a template's take their place."""
    output: Callable[[int, int], str] | None
    """The file of a call's output."""
    dump: str = OUTPUTS
    """The folder of `etdump` and `debug_buffer`."""
    feeder: str = ""
    """Shell commands that write the runner's standard input, until the file `ended` appears."""
    results: str = ""
    """A file that is made once the method has loaded, and that describes each output."""


class RunnerProtocol:
    """The flags and files that one kind of runner understands."""

    name = ""
    mark = b""
    """Of the three programs, only its own holds these bytes."""
    fixes_sizes = False
    """Whether it takes each input at the size that the program declares."""

    def takes(self, calls: Sequence[Sequence[Input]], outputs: Sequence[Shape | None]) -> bool:
        """Whether it can make these calls on one loaded program."""
        return True

    def needs_a_last_output(self, calls: int) -> bool:
        """One that nobody reads. Once its file is there, all the others are whole."""
        return False

    def launch(self, order: RunOrder, folder: Path) -> Launch:
        """Writes the inputs."""
        raise NotImplementedError


class EttapRunnerProtocol(RunnerProtocol):
    """The protocol of runner/ettap_runner.cpp, whose head describes its files."""

    name, mark = "ettap_runner", b"ettap-calls"

    def launch(self, order: RunOrder, folder: Path) -> Launch:
        lines = ["ettap-calls 1"]
        for call, files in zip(order.calls, _written(order, folder), strict=True):
            lines += ["call", *map(_described, call, files)]
        _write_lines(folder / INPUTS / "calls", lines)
        words = ["--model_path", PROGRAM, "--method_name", order.method]
        words += ["--calls", f"{INPUTS}/calls", "--output_folder", OUTPUTS]
        words += ["--data_path", DATA] * order.has_data + _dump_flags(order)
        words += (word for library in order.libraries for word in ("--library", library))
        return Launch(words, f"{OUTPUTS}/{{}}-{{}}.bin".format, results=f"{OUTPUTS}/results")


def _described(item: Input, file: str) -> str:
    if isinstance(value := item.value, tuple):
        return " ".join(map(str, ("tensor", file, len(value), *value)))
    if isinstance(value, float):
        return f"double {value.hex()}"
    return "none" if value is None else f"{type(value).__name__} {value:d}"


def read_result(line: str) -> Any:
    """A line of `Launch.results`, in the form of `Input.value`."""
    kind, *words = line.split()
    if kind == "double":
        return float.fromhex(words[0])
    numbers = tuple(map(int, words))
    return {"tensor": numbers[1:], "int": sum(numbers), "bool": any(numbers)}.get(kind)


class QnnRunnerProtocol(RunnerProtocol):
    """The protocol of ExecuTorch's qnn_executor_runner. A file of shapes holds for all calls."""

    name, mark = "qnn_executor_runner", b"input_list_path"

    def takes(self, calls: Sequence[Sequence[Input]], outputs: Sequence[Shape | None]) -> bool:
        values = (*(item.value for item in calls[0]), *outputs)
        return _are_alike(calls) and all(isinstance(value, tuple) for value in values)

    def launch(self, order: RunOrder, folder: Path) -> Launch:
        if order.has_data:
            raise EttapError(f"{self.name} takes no .ptd file. Use ettap_runner.")
        _write_lines(folder / INPUTS / "list", list(map(" ".join, _written(order, folder))))
        words = ["--model_path", PROGRAM, "--input_list_path", f"{INPUTS}/list"]
        words += ["--output_folder_path", OUTPUTS, *_dump_flags(order)]
        words += ["--dump_intermediate_outputs"] * bool(order.debug_buffer_size)
        shapes: Any = {"input": [item.value for item in order.calls[0]], "output": order.outputs}
        for side, listed in shapes.items():
            # It cannot read an empty line. Only an output's number of elements matters to it.
            _write_lines(folder / INPUTS / side, [", ".join(map(str, s or [1])) for s in listed])
            words += [f"--{side}_shape_path", f"{INPUTS}/{side}"]
        return Launch(words, f"{OUTPUTS}/output_{{}}_{{}}.raw".format)


class CommandTemplateProtocol(RunnerProtocol):
    """The protocol of the user's own command, with the files of ExecuTorch's executor_runner."""

    fixes_sizes = True

    def __init__(self, words: Sequence[str], *, is_in_its_folder: bool) -> None:
        self._words, self._is_in_its_folder = list(words), is_in_its_folder
        self.fields = fields_of(words)
        if unknown := self.fields.difference(_FIELDS):
            raise EttapError(
                f"The runner has the unknown field {{{min(unknown)}}}. The fields are: "
                f"{', '.join(_FIELDS)}."
            )

    def takes(self, calls: Sequence[Sequence[Input]], outputs: Sequence[Shape | None]) -> bool:
        return len(calls) == 1 or (_SERVER_MODE in self._words and _are_alike(calls))

    def needs_a_last_output(self, calls: int) -> bool:
        return _SERVER_MODE in self._words

    def launch(self, order: RunOrder, folder: Path) -> Launch:
        needed = {"etdump", "debug_buffer"} if order.debug_buffer_size else {"output"}
        if not needed <= self.fields and "folder" not in self.fields:
            fields = " and ".join(f"{{{field}}}" for field in sorted(needed))
            raise EttapError(
                f"This run needs a runner with {fields}. With one that has no debug buffer, bring "
                "the taps home as outputs."
            )
        base = "" if self._is_in_its_folder else f"{folder}/"
        into, out = (INPUTS, OUTPUTS) if self._is_in_its_folder else (".", ".")
        inputs = [Path(into, f"input-{i}.bin").as_posix() for i in range(len(order.calls[0]))]
        values = {n: base + Path(out, n).as_posix() for n in ("output", "etdump", "debug_buffer")}
        values |= {
            "pte": base + PROGRAM,
            "inputs": ",".join(base + name for name in inputs),
            "method": order.method,
            "data": (base + DATA) * order.has_data,
            "folder": base[:-1] or ".",
            "debug_buffer_size": str(order.debug_buffer_size),
        }
        words = [_FIELD.sub(lambda field: values[field[1]], word) for word in self._words]
        if _SERVER_MODE in words:
            _written(order, folder)
            feeder = _feeder(order, inputs, f"{out}/output")
            return Launch(words, f"{OUTPUTS}/{{}}/output-{{}}.bin".format, out, feeder)
        for name, item in zip(inputs, order.calls[0], strict=True):
            (folder / name).write_bytes(item.data())
        has_outputs = not order.debug_buffer_size or "output" in self.fields
        return Launch(words, f"{out}/output-{{1}}.bin".format if has_outputs else None, out)


def _feeder(order: RunOrder, inputs: Sequence[str], output: str) -> str:
    """A server reads its inputs anew for each line. Only a log, if any, says that it is done."""
    last = f"{output}-{len(order.outputs)}.bin"
    moves = "".join(f"mv {INPUTS}/$c-{i}.bin {shlex.quote(to)}; " for i, to in enumerate(inputs))
    return (
        f"c=0; while [ $c -lt {len(order.calls)} ]; do {moves}echo; "
        f"until [ -e {last} ]; do [ -e ended -o ! -e {PROGRAM} ] && exit; sleep 0.01; done; "
        f"rm {last}; mkdir {OUTPUTS}/$c; mv {output}-*.bin {OUTPUTS}/$c; c=$((c + 1)); done"
    )


class ExecutorRunnerProtocol(RunnerProtocol):
    """The protocol of ExecuTorch's examples/portable/executor_runner."""

    name, mark, fixes_sizes = "executor_runner", b"output_file", True
    FLAGS = (
        "--model_path {pte} --method_name {method} --data_path {data} --inputs {inputs} "
        "--output_file {output}"
    )

    def takes(self, calls: Sequence[Sequence[Input]], outputs: Sequence[Shape | None]) -> bool:
        return _are_alike(calls)

    def needs_a_last_output(self, calls: int) -> bool:
        return calls > 1

    def launch(self, order: RunOrder, folder: Path) -> Launch:
        if order.debug_buffer_size:
            raise EttapError(f"{self.name} has no debug buffer. Bring the taps home as outputs.")
        words = [*self.FLAGS.split(), "--print_output", "none"]
        words += [_SERVER_MODE] * (len(order.calls) > 1)
        return CommandTemplateProtocol(words, is_in_its_folder=True).launch(order, folder)


KNOWN = (EttapRunnerProtocol(), QnnRunnerProtocol(), ExecutorRunnerProtocol())
"""The name of the last is a part of the one before."""


def fields_of(words: Sequence[str]) -> set[str]:
    return {field for word in words for field in _FIELD.findall(word)}


def _are_alike(calls: Sequence[Sequence[Input]]) -> bool:
    shapes = ([item.value for item in call if isinstance(item.value, tuple)] for call in calls)
    return len(set(map(tuple, shapes))) == 1


def _written(order: RunOrder, folder: Path) -> list[list[str]]:
    names = [[f"{INPUTS}/{c}-{i}.bin" for i in range(len(x))] for c, x in enumerate(order.calls)]
    for call, files in zip(order.calls, names, strict=True):
        for item, file in zip(call, files, strict=True):
            (folder / file).write_bytes(item.data())
    return names


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())


def _dump_flags(order: RunOrder) -> list[str]:
    files = ["--etdump_path", f"{OUTPUTS}/etdump", "--debug_output_path", f"{OUTPUTS}/debug_buffer"]
    size = order.debug_buffer_size
    return [*files, "--debug_buffer_size", str(size)] * bool(size)
