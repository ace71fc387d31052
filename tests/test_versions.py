import tomllib
from pathlib import Path

import executorch.backends
import pytest
from packaging.requirements import Requirement

import ettap
from ettap._upstream.versions import remark_on
from ettap.backends import known_backends

ROOT = Path(__file__).parent.parent


def test_installing_ettap_replaces_no_build_of_executorch_or_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}

    assert [str(needs[name]) for name in ("executorch", "torch", "torchao")] == [""] * 3


def test_a_newer_executorch_gets_a_note_and_an_older_one_an_error():
    for tested in ("1.5.1", "1.5.0a0+1b2c3d4", "1.6.0", "1.6.3+cpu"):
        assert remark_on(tested) == ""
    for nightly in ("1.7.0.dev20270101+cpu", "1.7.0a0+1b2c3d4", "2.0.0"):
        assert nightly in remark_on(nightly)
    for old in ("1.5.0", "1.4.1", "0.7.0a0+abc"):
        with pytest.raises(ettap.EttapError, match="Upgrade it"):
            remark_on(old)


def test_every_backend_in_the_wheel_has_a_row_in_the_docs():
    top = Path(next(iter(executorch.backends.__path__)))
    found = {each for each in (*top.iterdir(), *(top / "apple").iterdir()) if each.is_dir()}
    shared = {"__pycache__", "aoti", "apple", "example", "test", "transforms"}
    folders = {each.relative_to(top).as_posix() for each in found if each.name not in shared}
    lines = (ROOT / "docs" / "backends.md").read_text().splitlines()
    table = (line for line in lines if line.count("|") == 6)
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table]

    assert len(folders) > 10 and folders - {row[2] for row in rows} == set()
    assert {backend.name for backend in known_backends()} - {row[1] for row in rows} == set()
