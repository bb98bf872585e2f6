import pytest

from tests.support.tiny_llama import write_tiny_llama


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("model"))
