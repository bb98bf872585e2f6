"""What the chart renders, read by the code that would read it in a cluster."""

import functools
import json
import re
import tomllib
from importlib.metadata import version

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _node_type_from_group_spec
from ray.serve.schema import ServeDeploySchema

from orchestrator.api.app import create_app
from orchestrator.cluster import application
from orchestrator.cluster.environment import embedded_environment
from orchestrator.cluster.resources import worker_gpus
from orchestrator.config.api import ApiSettings
from orchestrator.config.settings import Config
from orchestrator.config.sources import config_from_args, load_config, with_secrets
from orchestrator.operations.routes import add_routes
from tests.kubernetes import settings_schema
from tests.kubernetes.chart import CHART, EVERYTHING, POD_SETTINGS, VALUES_FILES, Refused, Release
from tests.support.paths import ROOT
from workers.checkpoint.tiny_model import write_tiny_model

VLLM = {"engine": "vllm"}


@functools.cache
def release_of(file):
    return Release(file=file)


def demands(release):
    """The Ray resources of one replica of each role, as built while the cluster has only its head."""
    config = config_from_args(release.args)
    gpus = worker_gpus(config, {})
    found = {}
    for role in ("router", *config.pools):
        declared = application.deployment(dict, role, 1, config, gpus.get(role, 0))
        options = declared.ray_actor_options
        found[role] = options["resources"] | {"GPU": options["num_gpus"]}
        assert declared._replica_config.placement_group_bundles in (None, [found[role]])
    return found


@pytest.mark.parametrize(("single", "pods"), [(False, {"prefill": 1, "decode": 2}), (True, {"workers": 5})])
def test_each_pool_may_have_its_own_gpus_for_a_worker(single, pods):
    pools = {"gpusPerWorker": 2, "prefill": {"gpusPerWorker": 1}, "decode": {"replicas": 2}}
    release = Release({"settings": VLLM, "singlePod": single, **pools})
    assert config_from_args(release.args).pool_ranks == (1, 2)
    assert {role: each["GPU"] for role, each in demands(release).items()} == {
        "router": 0,
        "prefill": 1,
        "decode": 2,
    }
    for name, gpus in pods.items():
        (container,) = release.groups[name]["template"]["spec"]["containers"]
        assert container["resources"]["limits"]["nvidia.com/gpu"] == str(gpus)


@pytest.mark.parametrize("file", VALUES_FILES)
def test_each_pool_fits_its_group_and_no_other(file):
    release = release_of(file)
    ServeDeploySchema.model_validate(release.serve_config)
    offers = {
        name: _node_type_from_group_spec(group, name == "head")["resources"]
        for name, group in release.groups.items()
    }
    sizes = {each["name"]: each["num_replicas"] for each in release.application["deployments"]}
    taken = dict.fromkeys(offers, 0)
    for role, demand in demands(release).items():
        (group,) = [name for name in offers if all(offers[name].get(k, 0) >= n for k, n in demand.items())]
        assert group == (role if role in offers else "workers")
        assert sizes.pop(role) <= offers[group][f"baton-{role}"] * release.groups[group]["replicas"]
        taken[group] += demand["GPU"]
    assert not sizes
    limits = {name: release.container(name)["resources"]["limits"] for name in offers}
    assert taken == {name: int(limits[name].get("nvidia.com/gpu", 0)) for name in offers}


def test_an_empty_prefill_pool_has_a_group_in_which_to_grow():
    release = Release({"prefill": {"replicas": 0}})
    assert (release.groups["prefill"]["replicas"], release.args["prefill_gpus_per_worker"]) == (0, 1)
    assert release.container("prefill")["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert [*demands(release)] == [each["name"] for each in release.application["deployments"]]


@pytest.mark.parametrize(
    ("role", "single", "group"),
    [("router", False, "router"), ("prefill", False, "prefill"), ("decode", True, "workers")],
)
def test_pod_settings_reach_their_pods_and_no_others(role, single, group):
    release = Release({role: POD_SETTINGS, "singlePod": single})
    for name, each in release.groups.items():
        team = {"team": each["template"]["metadata"]["annotations"].get("team")}
        found = release.pod(name) | {"podAnnotations": team}
        matching = [key for key in POD_SETTINGS if found.get(key) == POD_SETTINGS[key]]
        assert matching == ([*POD_SETTINGS] if name == group else [])


def test_compiled_kernels_go_to_the_model_volume():
    mounts = release_of("values.yaml").container("decode")["volumeMounts"]
    assert {"name": "models", "mountPath": "/models"} in mounts
    assert release_of("values.yaml").environment("decode")["TRITON_CACHE_DIR"].startswith("/models/")
    assert release_of("values-v4-flash.yaml").environment("workers")["VLLM_CACHE_ROOT"].startswith("/models/")
    fixed = Release({"modelCache": {"persistentVolumeClaim": {"claimName": "models", "readOnly": True}}})
    assert "TRITON_CACHE_DIR" not in fixed.environment("decode")
    for read_only, folder in ((False, "/models/"), (True, "/tmp/")):
        claim = {"persistentVolumeClaim": {"claimName": "models", "readOnly": read_only}}
        sglang = Release({"settings": {"engine": "sglang"}, "modelCache": claim})
        assert sglang.environment("decode")["SGLANG_CACHE_DIR"].startswith(folder)
        assert sglang.container("decode")["image"].endswith("-sglang")


def test_failed_starts_do_not_end_an_install():
    """Serve gives up at the lower of these two."""
    release = release_of("values.yaml")
    declared = application.deployment(dict, "decode", 1, config_from_args(release.args), 1)
    assert declared._deployment_config.max_constructor_retry_count >= 10**6
    assert int(release.environment("head")["RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT"]) >= 10**6


def test_the_name_in_the_settings_is_the_applications():
    assert Release().application["name"] == "baton"
    assert Release({"settings": {"name": "second"}}).application["name"] == "second"


def test_the_schema_has_the_configs_keys():
    stored = json.loads(settings_schema.SCHEMA.read_text())["properties"]["settings"]["properties"]
    assert stored == settings_schema.settings(), "run python -m tests.kubernetes.settings_schema"
    assert json.loads(settings_schema.VLLM_RULES.read_text()) == settings_schema.vllm_rules(), "run it"
    assert json.loads(settings_schema.SGLANG_RULES.read_text()) == settings_schema.sglang_rules(), "run it"
    assert set(json.loads(settings_schema.LIVE_SETTINGS.read_text())) == settings_schema.LIVE, "run it"
    assert Config.model_fields.keys() >= settings_schema.FROM_VALUES | settings_schema.FIXED


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("values-v4-flash.yaml", "v4-flash-4p4d.yaml"),
        ("values-rdma.yaml", "v4-flash-4p4d.yaml"),
        ("values-v4-flash-sglang.yaml", "v4-flash-4p4d-sglang.yaml"),
    ],
)
def test_v4_flash_has_the_settings_of_its_config_file(file, config):
    ours = config_from_args(release_of(file).args)
    theirs = load_config({}, {}, ROOT / "configs" / config)
    assert (ours.model, ours.max_length) == (theirs.model, theirs.max_length)
    for role in theirs.pools:
        assert ours.pool_vllm_options(role) == theirs.pool_vllm_options(role)
        assert ours.pool_sglang_options(role) == theirs.pool_sglang_options(role)


def test_the_versions_are_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]
    assert release_of("values.yaml").cluster["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]


def test_pods_tune_ray_as_the_embedded_one_is():
    embedded = embedded_environment({})
    tuning = {name for name in embedded if re.match("RAY_([a-z]|SERVE_|USAGE_)", name)}
    pod = release_of("values.yaml").environment("head")
    assert {name: pod.get(name) for name in tuning} == {name: embedded[name] for name in tuning}


def test_each_wait_outlasts_the_one_inside_it():
    release = Release({"drainSeconds": 1000})
    serve = config_from_args(release.args).drain_seconds + application.STOP_SECONDS
    assert release.spec["rayClusterDeletionDelaySeconds"] >= 1000
    assert release.environment("head")["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] == "0"
    assert release.pod("head")["terminationGracePeriodSeconds"] == 30
    for group in release.groups.keys() - {"head"}:
        ray = int(release.environment(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 1000 < serve < ray < release.pod(group)["terminationGracePeriodSeconds"]


def test_the_default_is_secured():
    release = release_of("values.yaml")
    config = with_secrets(config_from_args(release.args), release.environment("router"))
    assert config.api().api_keys == (release.secret("api_keys"),)
    assert config.api().admin_key == release.secret("admin_key")
    assert config.cluster_token.get_secret_value() == release.secret("cluster_token")
    assert release.cluster["authOptions"] == {"mode": "token", "secretName": "baton-keys"}
    assert not any(release.secret(key) in json.dumps(release.spec) for key in release.one("Secret")["data"])


def test_only_the_routers_mount_the_keys_file_and_in_a_way_that_follows_its_secret():
    release = Release({"auth": {"keysSecret": "123"}})
    for group in release.groups:
        pod = release.pod(group)
        mounts = [each for each in pod["containers"][0]["volumeMounts"] if each["name"] == "keys"]
        volumes = [each["secret"] for each in pod["volumes"] if each["name"] == "keys"]
        assert volumes == [{"secretName": "123"}] * (group == "router")
        assert mounts == [{"name": "keys", "mountPath": "/etc/baton/keys", "readOnly": True}] * len(volumes)
    assert config_from_args(release.args).keys_file == "/etc/baton/keys/keys.yaml"


def test_an_existing_secret_replaces_the_generated_one():
    release = Release({"auth": {"existingSecret": "mine"}})
    assert not release.all("Secret")
    assert set(re.findall(r'"(mine|baton-keys)"', json.dumps(release.spec))) == {"mine"}


def test_selectors_find_their_pods():
    release = Release(EVERYTHING)

    def groups(selector):
        labels = {name: group["template"]["metadata"]["labels"] for name, group in release.groups.items()}
        return [name for name in labels if selector["matchLabels"].items() <= labels[name].items()]

    policy = release.one("NetworkPolicy")["spec"]
    (all_ports,) = [rule["from"] for rule in policy["ingress"] if "ports" not in rule]
    assert all_ports == [{"podSelector": policy["podSelector"]}]
    assert groups(policy["podSelector"]) == [*release.groups]
    assert groups(release.one("PodMonitor")["spec"]["selector"]) == ["router"]
    budgets = [each["spec"] for each in release.all("PodDisruptionBudget")]
    found = [(groups(budget["selector"]), budget["minAvailable"]) for budget in budgets]
    assert found == [(["router"], 1), (["decode"], 2)]


def test_sizes_and_live_settings_change_in_place_and_anything_else_makes_a_new_cluster():
    def identity(release):
        """What KubeRay compares leaves out each group's sizes and tolerations."""
        templates = [group["template"] for group in release.groups.values()]
        return release.args, [(each["metadata"], each["spec"] | {"tolerations": None}) for each in templates]

    tolerant = {"decode": {"tolerations": [{"operator": "Exists"}]}}
    before = identity(release_of("values.yaml"))
    assert identity(Release({"decode": {"replicas": 3}, "router": {"replicas": 1}})) == before
    live = {"max_requests": 7, "default_thinking": False, "model_alias": ["a"]}
    release = Release({"settings": live | {"profile": None}})
    assert (identity(release), release.live) == (before, live)
    for change in ({"settings": {"max_length": 99}}, {"decode": {"maxReplicas": 9}}, tolerant):
        assert identity(Release(change))[1] != before[1]


@pytest.mark.parametrize("text", ["007", "1e3", "null", 'it\'s "a": {b} #c\n- $(HOME) $$ {{ .x }} é 😀'])
def test_text_stays_text(text):
    values = {
        "settings": {"served_model_name": text, "cache_tokens": 12000000, "max_body_bytes": 2**40},
        "env": {"NO": text, "BIG": 10**6},
        "decode": {"nodeSelector": {"on": text}},
        "service": {"annotations": {"y": text}},
        "auth": {"tlsSecret": "123"},
    }
    release = Release("\ufeff" + yaml.safe_dump(values, default_style='"').replace("\n", "\r\n"), name="no")
    assert release.settings.items() >= values["settings"].items()
    assert '"cache_tokens":12000000,' in release.spec["serveConfigV2"]
    assert release.environment("decode").items() >= {"NO": text, "BIG": "1000000"}.items()
    assert release.pod("decode")["nodeSelector"] == {"on": text}
    assert release.pod("decode")["volumes"][-1]["secret"] == {"secretName": "123"}
    assert release.spec["serveService"]["metadata"]["annotations"] == {"y": text}
    assert release.one("RayService")["metadata"]["name"] == "no"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"gpusPerWoker": 1}, "'gpusPerWoker' not allowed"),
        ({"settings": {"max_lenght": 9}}, "'max_lenght' not allowed"),
        ({"settings": {"api_keys": "in the open"}}, "'api_keys' not allowed"),
        ({"settings": {"dtype": "bf16"}}, "/settings/dtype"),
        ({"settings": {"served_model_name": 3.10}}, "want null or string"),
        ({"env": {"BATON_DTYPE": "float32"}}, "BATON_DTYPE"),
        ({"decode": {"replicas": 0}}, "/decode/replicas"),
        ({"decode": None}, "missing property 'decode'"),
        ({"gpusPerWorker": 0.5}, "/gpusPerWorker"),
        ({"decode": {"replicas": 5}}, "decode.replicas is 5, above decode.maxReplicas"),
        ({"prefill": {"minReplicas": 5}}, "prefill.minReplicas is 5, above prefill.maxReplicas"),
        ({"decode": {"memoryGi": 16}}, "sharedMemoryGi is 16 and counts toward decode.memoryGi"),
        ({"gpusPerWorker": 2}, "the torch engine uses one GPU"),
        ({"gpusPerWorker": 0, "settings": {"device": "cuda"}}, "gpusPerWorker is 0"),
        ({"gpusPerWorker": 16, "settings": VLLM}, "needs 16 GPUs"),
        ({"gpusPerWorker": 4, "settings": VLLM, "singlePod": True, "decode": {"replicas": 2}}, "needs 12"),
        (
            {"gpusPerWorker": 4, "settings": VLLM | {"decode_vllm_options": {"tensor-parallel-size": 2}}},
            "set decode.gpusPerWorker",
        ),
        ({"prefill": {"gpusPerWorker": 2}}, "the torch engine uses one GPU"),
        ({"prefill": {"gpusPerWorker": 0}}, "0 for one pool only"),
        ({"decode": {"gpusPerWorker": 16}, "settings": VLLM}, "group decode needs 16 GPUs"),
        ({"decode": {"gpusPerWorker": 2}, "settings": VLLM | {"deterministic": True}}, "round differently"),
        ({"router": {"gpusPerWorker": 1}}, "'gpusPerWorker' not allowed"),
        ({"settings": {"vllm_options": {"block_size": 16}}}, "settings.engine is not vllm"),
        ({"settings": VLLM | {"cache_tokens": 64}}, "is for the torch engine"),
        (
            {
                "singlePod": True,
                "prefill": {"nodeSelector": {"a": "1"}},
                "decode": {"nodeSelector": {"a": "2"}},
            },
            "nodeSelectors differ in a",
        ),
        (
            {"singlePod": True, "prefill": {"runtimeClassName": "a"}, "decode": {"runtimeClassName": "b"}},
            "prefill.runtimeClassName and decode.runtimeClassName differ",
        ),
        ({"settings": {"model": "/models/mine", "revision": "v1"}}, "has no revisions"),
        ({"settings": {"profile": "v5"}}, "/settings/profile"),
        ({"settings": {"tool_format": "hermse"}}, "/settings/tool_format"),
        ({"upgradeStrategy": "Recreate"}, "/upgradeStrategy"),
        ({"monitoring": {"alerts": True}}, "turn both on"),
    ],
)
def test_typos_and_impossible_sizes_are_refused(values, cause):
    with pytest.raises(Refused, match=re.escape(cause)):
        Release(values)


@pytest.mark.parametrize("name", ["7b", "a.b", "a" * 48])
def test_a_name_that_kuberay_would_refuse_is_refused(name):
    with pytest.raises(Refused, match="KubeRay refuses the name"):
        Release(name=name)


def test_the_ingress_publishes_every_route_but_the_metrics(tmp_path):
    app = create_app(None, ApiSettings(str(write_tiny_model("v4", tmp_path))))
    add_routes(app, "model", None, None)
    (rule,) = Release(EVERYTHING).one("Ingress")["spec"]["rules"]

    def published(path):
        return any(
            path == each["path"]
            if each["pathType"] == "Exact"
            else f"{path}/".startswith(each["path"].rstrip("/") + "/")
            for each in rule["http"]["paths"]
        )

    assert {route.path for route in app.routes if not published(route.path)} == {"/metrics"}
