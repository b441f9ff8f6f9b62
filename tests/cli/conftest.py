import pytest


@pytest.fixture(params=["local", "gcs"])
def place(request):
    """The stores' own tests cover the rest."""
    return request.getfixturevalue(f"{request.param}_place")
