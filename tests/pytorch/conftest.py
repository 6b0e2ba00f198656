import pytest


@pytest.fixture(scope="session")
def torch_home(tmp_path_factory):
    return tmp_path_factory.mktemp("torch-home")


@pytest.fixture(autouse=True)
def fresh_dynamo(home, torch_home, monkeypatch):
    """These tests share one cache, since most of their kernels are alike."""
    import torch

    monkeypatch.setenv("FARM_HOME", str(torch_home))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(torch_home / "traced"))
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_num_threads(1)
