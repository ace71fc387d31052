"""A wheel and a git URL each give an ettap that runs the README's flow away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.test_docs import BLOCK, commands_in, shows

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text("utf-8")
UV = [sys.executable, "-m", "uv"]


def run(*command, exit_code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == exit_code, done.stderr
    return done


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_flow_from_an_installed_copy(source, tmp_path):
    pytest.importorskip("uv")
    copy, home = tmp_path / "copy", tmp_path / "venv"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    # That gives it torch and the rest, but not the editable ettap, which has a .pth of its own.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info"))
    shutil.rmtree(copy / "build", ignore_errors=True)
    for link in filter(Path.is_symlink, (copy / "src" / "ettap").iterdir()):
        target = os.readlink(link)  # As Git for Windows checks it out.
        link.unlink()
        link.write_text(target)
    if source == "wheel":
        run(*UV, "build", "--wheel", "--python", sys.executable, cwd=copy)
        (package,) = (copy / "dist").glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            run("git", *arguments, cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(*UV, "pip", "install", "--python", home, "--no-deps", package)
    shutil.rmtree(copy)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": {**os.environ, "PATH": path, "PYTHONPATH": ""}}

    assert str(site) in run("python", "-c", "import ettap; print(ettap)", **options).stdout
    first, shown, second = (block for *_, block in BLOCK.findall(README)[:3])
    done = [run(*words, exit_code=code, **options) for words, code in commands_in(first + second)]

    _, diagnosed, fixed, applied, reproduced = done
    assert shows(shown, diagnosed.stdout), diagnosed.stdout
    # A slow machine shows the steps; nothing else may come through.
    assert [line for line in diagnosed.stderr.splitlines() if not line.endswith(" ...")] == []
    assert "Error along the network" in (tmp_path / "report.html").read_text()
    assert fixed.stdout.startswith("FIXED") and "that `ettap fix` verified" in applied.stderr
    assert "fails in the same way" in reproduced.stdout
    assert (site / "ettap" / "py.typed").exists()
    for folder in ("backends", "partitioner_wrappers", "passes", "src/ettap"):
        top = ROOT / folder if folder.startswith("src") else ROOT
        sources = (file.relative_to(top) for file in (ROOT / folder).rglob("*.py"))
        assert [file for file in sources if not (site / "ettap" / file).exists()] == []
