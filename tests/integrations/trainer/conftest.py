import pytest


@pytest.fixture(autouse=True)
def no_precision_is_left(monkeypatch):
    """transformers 4 keeps `bf16` in the environment, for every later trainer."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
