import pytest

from tests.support.deepseek import write_variant
from tests.support.fake_workers import World
from tests.support.tiny_llama import write_tiny_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def v4(tmp_path_factory):
    """Two layers that have every kind of plane between them."""
    return write_variant("v4-odd-ratios", tmp_path_factory.mktemp("v4"))


@pytest.fixture(params=["llama", "v4"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def make():
    worlds = []

    async def make(*names, **options):
        worlds.append(World(**options))
        await worlds[-1].list(*names)
        return worlds[-1]

    yield make
    for world in worlds:
        await world.router.close()
