"""The chaos tests can fail: the suspected bug gives wrong answers under load, and Baton does not."""

import pytest

from tests.chaos.control import outcomes


@pytest.mark.parametrize(("racy", "concurrency"), [(True, 16), (False, 16)], ids=["control", "baton"])
def test_late_index_k_garbles_only_the_control(model, scripts, racy, concurrency):
    found = outcomes(model, scripts, concurrency, racy=racy)
    assert found["wrong tokens"] > 0 if racy else found.keys() == {"right"}
