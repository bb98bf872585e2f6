"""What the last release gave its users is all still there. docs/development.md lists it."""

import json
import re
from pkgutil import resolve_name

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from ray.serve._private.build_app import build_app

from tests.kubernetes.chart import CHART, EVERYTHING, Release
from tests.support.paths import ROOT

# With OF_VLLM, a value other than the default for each setting of the release.
SETTINGS = {
    **{"model": "some/model", "served_model_name": "name", "profile": "v41", "prefill": 2, "decode": 3},
    **{"routers": 2, "threads": 3, "gpus_per_worker": 0.5, "device": "cpu", "dtype": "bfloat16"},
    **{"index_dtype": "fp8", "deterministic": False, "max_length": 99, "cache_tokens": 999},
    **{"page_tokens": 8, "chunk_tokens": 32, "max_sequences": 7, "handoff": "always"},
    **{"min_handoff_tokens": 5, "transport": "grpc", "host": "0.0.0.0", "port": 81, "max_requests": 9},
    **{"max_body_bytes": 999, "max_json_depth": 9, "log_raw_output": True, "drain_seconds": 1.5},
    **{"planner_gpus": 8, "target_first_token_seconds": 3.5, "target_token_gap_seconds": 0.5},
    **{"api_keys": "a,b", "admin_key": "c", "allow_unauthenticated": True, "cluster_token": "d"},
    **{"tls_dir": "tls", "address": "auto", "slots": True, "dashboard_port": 82},
}
OF_VLLM = {
    **{"engine": "vllm", "dashboard": False, "vllm_options": {"block_size": 32}},
    **{"prefill_vllm_options": {"max_num_seqs": 2}, "decode_vllm_options": {"max_num_seqs": 4}},
}
CHAT = {"model": "test", "max_tokens": 4, "temperature": 0, "messages": [{"role": "user", "content": "Hi"}]}
CALLS = [
    ("/v1/completions", {"model": "test", "prompt": [5] * 40, "max_tokens": 4, "temperature": 0}),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | {"max_tokens": "many"}),
    ("/v1/messages", CHAT),
    ("/v1/messages/count_tokens", CHAT),
    ("/v1/responses", {"model": "test", "input": "Hi", "max_output_tokens": 4, "temperature": 0}),
    ("/tokenize", CHAT),
    ("/v1/models", None),
    ("/health", None),
    ("/status", None),
]


def lost(old, new):
    """The entries of `old` that `new` lacks or has changed."""
    return {key: value for key, value in old.items() if new.get(key, KeyError) != value}


def test_every_command_keeps_its_flags_and_their_defaults(released, today):
    old = released.ask("commands")
    assert {"serve --no-dashboard", "verify 0"} <= old.keys()
    assert lost(old, today.ask("commands")) == {}


def test_every_setting_keeps_its_default(released, today):
    old = released.ask("settings", {}, {}, None)
    assert old.keys() == {*SETTINGS, *OF_VLLM}
    assert lost(old, today.ask("settings", {}, {}, None)) == {}


@pytest.mark.parametrize("settings", [SETTINGS, OF_VLLM], ids=["torch", "vllm"])
def test_flags_variables_and_files_mean_what_they_did(released, today, settings, tmp_path):
    (file := tmp_path / "baton.yaml").write_text(yaml.safe_dump(settings))
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    variables = {f"BATON_{key.upper()}": text for key, text in texts.items()}
    for sources in ((texts, {}, None), ({}, variables, None), ({}, {}, str(file))):
        old = released.ask("settings", *sources)
        assert lost(settings, old) == lost(old, today.ask("settings", *sources)) == {}


def test_the_shipped_config_means_what_it_did(released, today):
    sources = {}, {}, str(released.root / "configs/v4-flash-4p4d.yaml")
    assert lost(released.ask("settings", *sources), today.ask("settings", *sources)) == {}


def leaves(value, path=""):
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not (isinstance(value, dict) and value):
        return {path: value}
    return {at: leaf for key, inner in value.items() for at, leaf in leaves(inner, f"{path}/{key}").items()}


def test_the_chart_knows_every_value_that_it_did(released):
    def names(chart):
        schema = json.loads((chart / "values.schema.json").read_text())

        def under(rule, path):
            if "$ref" in rule:
                rule = schema["definitions"][rule["$ref"].rpartition("/")[2]]
            for name, inner in rule.get("properties", {}).items():
                yield path + name
                yield from under(inner, f"{path}{name}.")

        return set(under(schema, ""))

    old = names(released.root / "helm/baton")
    assert {"ingress.host", "prefill.tolerations"} <= old
    assert old - names(CHART) == set()


@pytest.mark.parametrize(
    "file", ["values.yaml", "values-cpu.yaml", "values-rdma.yaml", "values-v4-flash.yaml"]
)
def test_saved_chart_values_deploy_the_same_application(released, today, file):
    chart = released.root / "helm/baton"
    values = EVERYTHING if file == "values.yaml" else None
    old, new = (Release(values, file=chart / file, chart=each) for each in (chart, CHART))
    assert new.application["import_path"] == old.application["import_path"]
    settings = released.ask("application_settings", old.args)
    # Pods of today's image get the old chart's arguments, and the new chart's.
    for args in (old.args, new.settings):
        assert lost(settings, today.ask("application_settings", args)) == {}
    before, after = ({(each["kind"], each["metadata"]["name"]) for each in it.objects} for it in (old, new))
    assert before <= after


def test_the_import_path_builds_the_same_deployments(monkeypatch):
    """tests/kubernetes deploys it on a real cluster."""
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 2})
    application = resolve_name("orchestrator.cluster.application:build")({"prefill": 2, "decode": 3})
    built = build_app(application, name="baton")
    assert {each.name: each.num_replicas for each in built.deployments} == {
        "router": 1,
        "prefill": 2,
        "decode": 3,
    }


def test_the_make_targets_remain(released):
    old, new = (
        set(re.search(r"^\.PHONY:((?:.*\\\n)*.*)", (root / "Makefile").read_text(), re.M)[1].split())
        for root in (released.root, ROOT)
    )
    assert "serve" in old
    assert old <= new


def replies(baton):
    """Every field of the reply to each call. Those that differ from run to run give only their type."""
    found = {}
    for number, (path, body) in enumerate(CALLS):
        reply = baton.http.post(path, json=body) if body else baton.http.get(path)
        found |= leaves({"status": reply.status_code, "body": reply.json()}, f"{number} {path}")
    varies = re.compile(r".*/(p?id|created(_at)?|completed_at|message|signature)|.* /status/body/.*")
    return {at: type(leaf) if varies.fullmatch(at) else leaf for at, leaf in found.items()}


def series(baton):
    families = text_string_to_metric_families(baton.http.get("/metrics").text)
    return {(each.name, family.type, *sorted(each.labels)) for family in families for each in family.samples}


def test_the_routes_answer_as_they_did_and_the_metrics_keep_their_names(deploy, released, today):
    old, new = (deploy(each, each, each, transport="grpc") for each in (released, today))
    assert "POST /admin/scale" in old.routes
    assert set(old.routes) - set(new.routes) == set()
    assert lost(replies(old), replies(new)) == {}
    assert ("baton_pages", "gauge", "role", "state", "worker") in series(old)
    assert {each for each in series(old) - series(new) if not each[0].endswith("_created")} == set()


def test_metrics_that_only_a_fault_moves_are_still_in_the_manual(released):
    """tests/observability holds the manual's table against the code."""

    def documented(root):
        text = "".join(page.read_text() for page in (root / "docs").rglob("*.md"))
        return set(re.findall(r"^\| `(baton_\w+(?:\{.*?\})?)` \| (counter|gauge|histogram) ", text, re.M))

    assert ("baton_guard_trips_total{guard}", "counter") in documented(released.root)
    assert documented(released.root) - documented(ROOT) == set()
