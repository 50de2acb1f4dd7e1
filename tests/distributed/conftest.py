"""Groups of 2 and 3 gloo processes on loopback, started once and shared by all tests."""

import pytest

from tests.distributed.support import Crew


@pytest.fixture(scope="session")
def crews(tmp_path_factory):
    started = {size: Crew(size, tmp_path_factory) for size in (2, 3)}
    yield started
    for crew in started.values():
        crew.stop()


@pytest.fixture(params=[2, 3], ids="{} ranks".format)
def on_ranks(request, crews):
    """`on_ranks(function, *arguments)` calls it on every rank, and lists what they return."""
    return crews[request.param].run
