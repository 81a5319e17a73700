import models
import pytest


@pytest.fixture(scope="module", autouse=True)
def one_device():
    """It compiles sooner. A test with a mesh asks for its devices."""
    with models.devices(1):
        yield
