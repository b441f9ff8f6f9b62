import pytest

from tests.trust.projects import Projects


@pytest.fixture
def projects(tmp_path, monkeypatch):
    monkeypatch.delenv("RECORDABLE_TRUSTED", raising=False)
    yield (made := Projects(tmp_path, monkeypatch))
    made.forget()


@pytest.fixture
def exp(tmp_path):
    return tmp_path / "exp"
