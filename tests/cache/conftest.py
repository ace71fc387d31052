import pytest


@pytest.fixture(autouse=True)
def shelf(tmp_path, monkeypatch):
    """The folder of an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.delenv("ETTAP_CACHE_MIB")
    return tmp_path / "a cache" / "ettap" / "builds"
