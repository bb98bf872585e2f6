"""The chaos tests can fail: the suspected bug gives wrong answers under load, and Baton does not."""

from tests.chaos.control import outcomes


def test_late_index_k_garbles_the_control_under_load_and_not_baton(model, scripts):
    assert outcomes(model, scripts[:2], 1, racy=True).keys() == {"right"}
    assert outcomes(model, scripts, 16, racy=True)["wrong tokens"]
    assert outcomes(model, scripts, 16, racy=False).keys() == {"right"}
