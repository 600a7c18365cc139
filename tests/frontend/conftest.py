import pytest
from support.backends import DEVICES
from support.eager import Inputs


@pytest.fixture(params=DEVICES)
def on(request):
    """Makes inputs on each device in turn."""
    return Inputs(request.param)
