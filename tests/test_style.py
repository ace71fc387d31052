"""Two rules of the source that no linter checks."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ("src/ettap", "backends", "passes", "partitioner_wrappers")
SOURCES = {
    file: file.read_text("utf-8") for each in FOLDERS for file in (ROOT / each).rglob("*.py")
}


def test_every_module_and_class_has_a_docstring():
    nodes = ((file, node) for file, text in SOURCES.items() for node in ast.walk(ast.parse(text)))
    named = [(f, n) for f, n in nodes if isinstance(n, ast.Module | ast.ClassDef)]

    assert len(named) > 300
    assert [(f.name, getattr(n, "name", "")) for f, n in named if not ast.get_docstring(n)] == []


def test_only_the_judge_gives_verdicts():
    giving = re.compile(r"\bverdict=|(?<!class )\b(Report|Ablation)\(|\.of_failure\(")
    folders = {file.parent.name for file, text in SOURCES.items() if giving.search(text)}

    assert folders == {"judge", "report"}
