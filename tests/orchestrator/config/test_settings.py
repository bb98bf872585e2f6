import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from orchestrator.cli.main import app
from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config
from orchestrator.config.sources import config_from_args, flag, load_config
from tests.support.paths import ROOT


@pytest.fixture
def load(tmp_path):
    def load(content=b"", environ=None, **flags):
        path = tmp_path / "baton.yaml"
        path.write_bytes(content)
        return load_config(flags, environ or {}, path)

    return load


def test_flags_beat_variables_and_variables_beat_the_file(load):
    environ = {"BATON_DECODE": "3", "BATON_ROUTERS": "3"}
    config = load(b"prefill: 2\ndecode: 2\nrouters: 2\n", environ, routers="4", decode=None)
    assert (config.prefill, config.decode, config.routers) == (2, 3, 4)


@pytest.mark.parametrize(
    "content",
    [
        b"page_tokens: 32\n",
        b"page-tokens: 32",
        b"\xef\xbb\xbfpage_tokens: 32\r\n# note\r\n",
        b"---\npage_tokens: '32'\nport:\n",
        b'{"page_tokens": 32, "model": null}',
        "page_tokens: 32\n".encode("utf-16"),
    ],
)
def test_files_as_people_save_them(load, content):
    assert load(content) == Config(page_tokens=32)


@pytest.mark.parametrize("content", [b"", b"# nothing yet\r\n", b"\xef\xbb\xbf"])
def test_an_empty_file_gives_the_defaults(load, content):
    assert load(content) == Config()


@pytest.mark.parametrize("name", ["3.10", "0731", "1_000", "2026-07-31", "7"])
def test_a_name_that_looks_like_a_number_keeps_its_spelling(load, name):
    config = load(f"model: {name}\nserved-model-name: {name}  # note\nport: 8_001".encode())
    assert (config.model, config.served_model_name, config.port) == (name, name, 8001)


@pytest.mark.parametrize("end", ["", "\r"])
def test_a_variable_can_name_the_file(tmp_path, end):
    (tmp_path / "a.yaml").write_text("decode: 5")
    assert load_config({}, {"BATON_CONFIG": f"{tmp_path / 'a.yaml'}{end}"}).decode == 5
    assert load_config({}, {"BATON_CONFIG": end}) == Config()


@pytest.mark.parametrize(
    ("content", "environ", "flags", "message"),
    [
        (b"prefil: 2", {}, {}, r"'prefil' in .*baton.yaml is not a setting; did you mean prefill\?"),
        (b"7: 2", {}, {}, "'7' in .* is not a setting"),
        (b"port: 1\nport: 2", {}, {}, "port is set twice"),
        (b"max-length: 8\nmax_length: 9", {}, {}, "max_length is set twice"),
        (b"- port", {}, {}, "key: value"),
        (b"port: [1", {}, {}, "not valid YAML.*line 1"),
        (b"model: \xff", {}, {}, "not valid YAML"),
        (b"decode: 0", {}, {}, "decode in .*baton.yaml is 0: .* greater than or equal to 1"),
        (b"decode: yes", {}, {}, "decode in .* is True"),
        (b"", {"BATON_DECOD": "2"}, {}, r"BATON_DECOD is not a setting; did you mean BATON_DECODE\?"),
        (b"", {"BATON_PORT": "http"}, {}, "BATON_PORT is 'http'"),
        (b"", {}, {"dtype": "fp32"}, "--dtype is 'fp32'.*'float32'"),
        (b"", {}, {"engine": "llama.cpp"}, "should be 'torch'"),
        (b"", {}, {"dashboard_port": "8000"}, "both 8000"),
        (b"", {}, {"speculate": "-1"}, "--speculate is '-1'"),
        (b"engine: vllm", {}, {"speculate": "4"}, "vLLM takes speculative_config"),
        (b"deterministic: no", {}, {"speculate": "4"}, "speculate needs deterministic mode"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, content, environ, flags, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(content, environ, **flags)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("given", "expected"), [(None, (7, None)), ("0", (0, None)), ("3", (3, True))])
def test_asking_for_drafts_turns_deterministic_mode_on(load, given, expected):
    engine = load(speculate=given).worker("decode", host="127.0.0.1", threads=1).engine
    assert (engine.speculate, engine.deterministic) == expected


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.yaml"):
        load_config({}, {}, tmp_path / "absent.yaml")


def test_variables_that_kubernetes_injects_are_not_settings(load):
    environ = {
        "BATON_PORT": "tcp://10.0.0.7:8000",
        "BATON_SERVICE_HOST": "10.0.0.7",
        "BATON_SERVICE_PORT": "8000",
        "BATON_SERVICE_PORT_HTTP": "8000",
        "BATON_PORT_8000_TCP_ADDR": "10.0.0.7",
        "BATON_HEAD_SVC_PORT": "tcp://10.0.0.8:6379",
        "BATON_HEAD_SVC_PORT_6379_TCP_PROTO": "tcp",
        "BATON_MODEL": "",
    }
    assert load(environ=environ) == Config()


def test_application_args_are_read_like_a_file():
    assert config_from_args({"page-tokens": 8, "profile": None}) == Config(page_tokens=8)
    with pytest.raises(ConfigError, match="did you mean decode"):
        config_from_args({"decoder": 2})


def test_workers_and_the_api_get_their_settings():
    config = Config(
        model="m",
        dtype="float32",
        transport="grpc",
        handoff="always",
        min_handoff_tokens=99,
        max_body_bytes=5,
    )
    worker = config.worker("decode", host="10.0.0.1", threads=3)
    assert (worker.engine.model, worker.engine.dtype, worker.engine.threads) == ("m", "float32", 3)
    assert (worker.handoff.host, worker.handoff.transport, worker.min_handoff_tokens) == (
        "10.0.0.1",
        "grpc",
        1,
    )
    assert worker.probe_seconds == 30
    auto = Config(model="m", min_handoff_tokens=99)
    assert auto.worker("decode", host="h", threads=1).min_handoff_tokens == 99
    assert (config.api().model, config.api().max_body_bytes) == ("m", 5)


def test_every_setting_is_a_flag_and_is_documented():
    shown = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "200", "NO_COLOR": "1"}).output
    documented = set(
        re.findall(r"^\| `(--[\w-]+)", (ROOT / "docs/operate/configuration.md").read_text(), re.MULTILINE)
    )
    assert documented == {flag(key) for key in Config.model_fields}
    assert all(name in shown for name in documented)


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("orchestrator.cli.main", ["ray", "torch", "fastapi", "grpc"]),
        (
            "orchestrator.cluster.application, orchestrator.routing.dispatcher, orchestrator.api.app",
            ["torch", "nixl"],
        ),
    ],
)
def test_heavy_packages_stay_unimported(module, absent):
    code = f"import sys, {module}; print([name for name in {absent} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_deadlines_reach_a_worker():
    seconds = {"start": 4, "hang": 5, "silence": 6, "lease": 7, "quarantine": 8}
    config = Config(**{f"{name}_seconds": value for name, value in seconds.items()})
    worker = config.worker("decode", host="127.0.0.1", threads=1)
    found = vars(worker) | vars(worker.handoff)
    assert {name: found[f"{name}_seconds"] for name in seconds} == seconds


def test_a_step_of_vllm_has_a_token_for_each_sequence():
    options = Config(engine="vllm", chunk_tokens=8, max_sequences=32).pool_vllm_options("decode")
    assert options == {"max_num_batched_tokens": 32, "max_num_seqs": 32}
    with pytest.raises(ValueError, match="starves"):
        Config(engine="vllm", vllm_options={"max_num_scheduled_tokens": 8})


def test_a_revision_in_vllms_options_pins_the_model(tmp_path):
    config = Config(engine="vllm", vllm_options='{"revision": "v2", "block_size": 32}')
    assert (config.revision, config.pool_vllm_options("decode")) == ("v2", {"block_size": 32})
    assert Config(model=str(tmp_path), engine="vllm", vllm_options={"revision": "v2"}).revision is None
    with pytest.raises(ValueError, match="different revisions"):
        Config(engine="vllm", revision="v1", decode_vllm_options={"revision": "v2"})
