import pytest

from zoo.data.tokenizer import load_tokenizer


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ZOO_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def byte_tokenizer():
    return load_tokenizer("bytes")
