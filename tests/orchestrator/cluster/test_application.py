from orchestrator.cluster.http import url_of


def test_the_url_is_one_that_a_client_can_use():
    assert url_of("0.0.0.0", 80, "10.0.0.2") == "http://10.0.0.2:80"
    assert url_of("::1", 80, "10.0.0.2") == "http://[::1]:80"
