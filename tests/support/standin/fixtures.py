"""How a test reaches the stand-in."""

import pytest

from tests.support.sim import device
from tests.support.standin.host import Host
from tests.support.standin.settings import SITE


@pytest.fixture(scope="session")
def npu_host():
    if not device.AVAILABLE:
        pytest.skip(
            "this torch cannot define a device type in Python, which the stand-in for torch_npu needs"
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SITE)
        host = Host()
    yield host
    host.close()
