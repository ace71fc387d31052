"""Command templates around a stock executor_runner."""

import shlex
import sys
from pathlib import Path

FLAGS = " --model_path {pte} --inputs {inputs} --output_file {output}"


def script(name):
    return shlex.join([sys.executable, str(Path(__file__).with_name(name))])


def template(runners):
    return shlex.quote(str(runners["executor_runner"])) + FLAGS


def misbehaving(how, runners):
    return f"{script('runner.py')} {how} {{output}} {template(runners)}"
