"""A wheel and a git URL each give an ettap that works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
UV = [sys.executable, "-m", "uv"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_from_an_installed_copy(source, tmp_path):
    pytest.importorskip("uv")
    copy, site = tmp_path / "copy", tmp_path / "site"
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
    run(*UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, package)
    shutil.rmtree(copy)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}

    if source == "wheel":
        done = run(sys.executable, site / "bin" / "ettap", "demo", "--html", "r.html", **options)
        assert "FAULTY: attention.weigh, demo.py line" in done.stdout
        assert str(site) in done.stdout
        # A slow machine shows the steps; nothing else may come through.
        assert [line for line in done.stderr.splitlines() if not line.endswith(" ...")] == []
        assert "Error along the network" in (tmp_path / "r.html").read_text()
    else:
        done = run(sys.executable, ROOT / "examples" / "drop_in.py", **options)
        assert len([line for line in done.stdout.splitlines() if line.endswith("]")]) == 4
    assert (site / "ettap" / "py.typed").exists()
    for folder in ("backends", "partitioner_wrappers", "passes", "src/ettap"):
        top = ROOT / folder if folder.startswith("src") else ROOT
        sources = (file.relative_to(top) for file in (ROOT / folder).rglob("*.py"))
        assert [file for file in sources if not (site / "ettap" / file).exists()] == []
