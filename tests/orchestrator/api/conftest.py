import anthropic
import openai
import pytest

from tests.support.scripted import scripted_router, write_v4_folder


@pytest.fixture(scope="session")
def v4_router(tmp_path_factory):
    folder = write_v4_folder(tmp_path_factory.mktemp("v4"))
    settings = {"profile": "v4", "keep_alive_seconds": 0.3, "max_body_bytes": 4 << 20, "log_raw_output": True}
    with scripted_router(folder, **settings) as router:
        yield router


@pytest.fixture
def backend(v4_router):
    v4_router.backend.reset()
    return v4_router.backend


@pytest.fixture
def http(v4_router, backend):
    return v4_router.http


@pytest.fixture(scope="session")
def openai_sdk(v4_router):
    with openai.OpenAI(base_url=f"{v4_router.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def anthropic_sdk(v4_router):
    with anthropic.Anthropic(base_url=v4_router.url, api_key="none", max_retries=0) as client:
        yield client
