from transfer.rpc.host import is_loopback


def test_only_an_address_of_this_host_alone_is_loopback():
    ours = ["localhost", "LocalHost", "127.0.0.1", "127.8.0.9", "::1", "0:0:0:0:0:0:0:1"]
    others = ["", "0.0.0.0", "::", "10.0.0.1", "127.example.com", "localhost.example.com"]
    assert list(filter(is_loopback, ours + others)) == ours
