import pytest
from harness import Server


@pytest.fixture(scope="session")
def voice():
    """The default pipeline, on real weights."""
    with Server() as server:
        yield server
