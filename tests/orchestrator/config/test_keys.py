import pytest

from orchestrator.cluster.preflight import preflight
from orchestrator.config.errors import ConfigError
from orchestrator.config.keys import SECRETS, reveal
from orchestrator.config.settings import Config
from orchestrator.config.sources import config_from_args, load_config, with_secrets


@pytest.fixture
def load(tmp_path):
    def load(content="", **environ):
        (tmp_path / "baton.yaml").write_text(content)
        return load_config({}, environ, tmp_path / "baton.yaml")

    return load


def test_keys_as_people_save_them(load):
    for text in ("a,b", " a , b,\n", "\ufeffa\r\nb\r\n"):
        assert load(BATON_API_KEYS=text).api().api_keys == ("a", "b")
    for text in ("api_keys: a, b", "api_keys: [a, b]", "api-keys: |\n  a\n  b\n"):
        assert load(text).api().api_keys == ("a", "b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("api_keys: [sk-hunter2", "not valid YAML at line 1"),
        ("admin_key: *sk-hunter2", "not valid YAML at line 1"),
        ("admin_key: !sk-hunter2", "not valid YAML at line 1"),
        ("admin_key: sk-hunter2 é", "admin_key in .* is unusable: use only printable ASCII"),
        ("cluster_token: [sk-hunter2]", "must be text"),
        ("admin_key: 0123456", "put it in quotes"),
        ("api_keys: ','", "it is empty"),
        ("api_keys: []", "it is empty"),
        ("admin_key: sk-hunter2\ndashboard_port: 8000", "both 8000"),
    ],
)
def test_a_mistake_is_named_without_the_secret(load, content, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(content)
    assert "hunter" not in str(caught.value)


def test_no_printed_setting_shows_a_secret():
    config = Config(**dict.fromkeys(SECRETS, "sk-hunter2"))
    assert (
        "hunter" not in f"{config} {config!r} {config.model_dump()} {config.model_dump_json()} {config.api()}"
    )


@pytest.mark.parametrize("key", SECRETS)
def test_a_secret_comes_from_a_replicas_variables_and_never_from_args(key):
    with pytest.raises(ConfigError, match=f"dashboard shows; set BATON_{key.upper()}") as caught:
        config_from_args({key: "sk-hunter2"})
    assert "hunter" not in str(caught.value)
    environ = {f"BATON_{key.upper()}": "node\n", "BATON_DECODE": "7", "BATON_UNKNOWN": "1"}
    assert with_secrets(Config(), environ) == Config(**{key: "node"})
    assert reveal(getattr(with_secrets(Config(**{key: "given"}), environ), key)) == "given"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "0", "localhost.example"])
def test_beyond_loopback_needs_a_key_or_the_flag(host):
    for settings in ({}, {"admin_key": "a"}):
        with pytest.raises(ConfigError, match="set BATON_API_KEYS, or pass --allow-unauthenticated"):
            Config(host=host, **settings).api()
    for settings in ({"api_keys": "k"}, {"allow_unauthenticated": True}):
        assert not Config(host=host, **settings).api().on_loopback


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_neither(host):
    assert Config(host=host).api().on_loopback


def test_missing_tls_files_stop_the_start(tmp_path):
    with pytest.raises(ConfigError, match=r"tls_dir: cannot read .*tls\.crt"):
        preflight(Config(tls_dir=str(tmp_path)))
