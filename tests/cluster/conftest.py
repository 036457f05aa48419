import pytest
from containers import Project
from harness import Server


@pytest.fixture(scope="session")
def alone():
    """A sentence, and how `serve` speaks it with no container. This also fills the model cache that they mount."""
    with Server() as server:
        return "The same on any machine.", server.speak("The same on any machine.", seed=1)


@pytest.fixture(scope="module")
def cluster(alone, tmp_path_factory):
    """docker-compose.yml, with no setting but its port."""
    with Project(tmp_path_factory.mktemp("cluster")) as project:
        project.up()
        yield project
