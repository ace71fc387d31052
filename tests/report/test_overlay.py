"""The overlay in Model Explorer's own web app, served from its package with no network."""

import json
from pathlib import Path
from urllib.parse import parse_qs, quote, urlparse

import pytest
from playwright.sync_api import expect

import ettap
from benchmarks.faults import Fault, planted
from tests.support.nets import net

pytestmark = pytest.mark.browser


def serve(route):
    import model_explorer
    from model_explorer.extension_manager import ExtensionManager

    url = urlparse(route.request.url)
    file = Path(model_explorer.__file__).with_name("web_app") / (url.path[1:] or "index.html")
    if url.path.endswith("read_text_file"):
        route.fulfill(json={"content": Path(parse_qs(url.query)["path"][0]).read_text()})
    elif url.path.endswith("get_extensions"):
        route.fulfill(json=ExtensionManager([]).get_extensions_metadata())
    elif file.is_file():
        route.fulfill(path=file)
    else:
        route.fulfill(json={})


def test_model_explorer_loads_the_graph_and_its_colours(browser, tmp_path):
    graph, colours = (tmp_path / f"forward.{kind}.json" for kind in ("graph", "local_sqnr"))
    with planted(Fault("stem")):
        report = ettap.diagnose(*net(), check_fidelity=False, overlay=tmp_path)
    context = browser.new_context()
    context.route("**/*", serve)
    page = context.new_page()

    data = {"models": [{"url": str(graph)}], "nodeData": [str(colours)], "nodeDataTargets": [""]}
    page.goto(f"http://localhost/?data={quote(json.dumps(data))}")

    least = page.get_by_role("row").filter(has_text="Min")
    expect(least).to_contain_text(f"{round(report.culprits[0].local_sqnr, 1):g}", timeout=120_000)
    context.close()
    (stored,) = json.loads(graph.read_text())["graphs"]
    places = {node["id"]: node["namespace"] for node in stored["nodes"]}
    results = json.loads(colours.read_text())[stored["id"]]["results"]
    red = {places[name] for name, result in results.items() if "bgColor" in result}
    assert red == {"cluster (stem)", "cluster (norm)", "cluster (act)"}
