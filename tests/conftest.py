import shutil

import pytest
from clips import OMNI
from harness import ROOT, Server


@pytest.fixture(scope="session")
def voice():
    """The default pipeline, on real weights."""
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def tiny_wan(tmp_path_factory):
    """The config files of a video model, for `--random-weights`."""
    return shutil.copytree(ROOT / "tests/wan/tiny", tmp_path_factory.mktemp("wan"), dirs_exist_ok=True)


@pytest.fixture(scope="module")
def wan(tiny_wan):
    with Server(tiny_wan, "--random-weights", f"--set=materializer.model={tiny_wan / 'rife'}") as server:
        yield server


@pytest.fixture(scope="module")
def omni(tiny_wan):
    with Server(tiny_wan, *OMNI) as server:
        yield server
