import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.corpus import load_golden

pytest_plugins = ["tests.servers"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A private FARM_HOME, and none of the user's other settings."""
    for name in (
        "FARM_URL",
        "FARM_TOKEN",
        "FARM_DATABASE_URL",
        "FARM_BROKER_URL",
        "FARM_THREADS",
        "FARM_CACHE_SIZE",
        "FARM_KEEP_WEIGHTS",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("FARM_SHARED"):
        pytest.skip("FARM_SHARED does not name the folder with the AKG corpus and MindSpore samples")
    return Path(os.environ["FARM_SHARED"])


@pytest.fixture(scope="session")
def golden(shared):
    return load_golden(shared)


@pytest.fixture(scope="session")
def corpus(golden):
    return list(golden.load())


@pytest.fixture(scope="session")
def minilm():
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"MiniLM could not be downloaded: {error}")
