"""Writes the config's keys and rules into the chart: `python -m tests.kubernetes.settings_schema`."""

import json

from orchestrator.chat.deepseek.profiles import PROFILES
from orchestrator.chat.tool_formats.registry import AUTO, TOOL_FORMATS
from orchestrator.config.keys import SECRETS
from orchestrator.config.lists import LISTS
from orchestrator.config.live import LIVE
from orchestrator.config.settings import Config
from orchestrator.config.vllm_settings import _TORCH_ONLY, GPU_KEYS
from tests.support.paths import ROOT
from workers.api import sglang_options, vllm_options

SCHEMA = ROOT / "helm" / "baton" / "values.schema.json"
VLLM_RULES = SCHEMA.with_name("files") / "vllm_options.json"
SGLANG_RULES = VLLM_RULES.with_name("sglang_options.json")
LIVE_SETTINGS = VLLM_RULES.with_name("live_settings.json")
CHOICES = {"profile": [*PROFILES], "tool_format": [AUTO, *sorted(TOOL_FORMATS)]}
FROM_VALUES = {"prefill", "decode", "routers", "drain_seconds", "tls_dir", "keys_file", *GPU_KEYS, *SECRETS}
EMBEDDED_ONLY = {"dashboard", "dashboard_port", "prefill_cores"}
FIXED = {"host", "port", "slots", "allow_unauthenticated", "address", *EMBEDDED_ONLY}


def settings():
    """The schema of each key that the value `settings` takes. As in a config file, null leaves it unset."""
    properties = {}
    for key, field in Config.model_json_schema()["properties"].items():
        if key not in FROM_VALUES | FIXED:
            rule = field.get("anyOf", [field])[0]
            rule = {name: rule[name] for name in rule if name not in ("title", "default", "description")}
            rule |= {"enum": CHOICES[key]} if key in CHOICES else {}
            rule["type"] = [rule["type"], *["string"] * (key in LISTS), "null"]
            properties[key] = {"enum": [*rule["enum"], None]} if "enum" in rule else rule
    return properties


def vllm_rules():
    return {
        "torchOnly": _TORCH_ONLY,
        "refused": vllm_options._REFUSED,
        "oneOnly": [*vllm_options._ONE_ONLY],
        "notHandedOff": vllm_options._NOT_HANDED_OFF,
        "otherParallelism": [*vllm_options._OTHER_PARALLELISM],
        "speculationShorthands": vllm_options._SPECULATION_SHORTHANDS,
        "cachelessDrafters": [*vllm_options._CACHELESS_DRAFTERS],
    }


def sglang_rules():
    def patterns(table):
        return {
            reason: f"^({'|'.join(names.replace('*', '.*').split())})$" for reason, names in table.items()
        }

    return {
        "aliases": sglang_options._ALIASES,
        "batonsOwn": sglang_options._BATONS_OWN,
        "refused": patterns(sglang_options._REFUSED),
        "oneOnly": patterns(sglang_options._ONE_ONLY),
        "refusedValues": sglang_options._REFUSED_VALUES,
        "alike": [*sglang_options.ALIKE_IN_BOTH_POOLS],
    }


if __name__ == "__main__":
    SGLANG_RULES.write_text(json.dumps(sglang_rules(), indent=2) + "\n")
    VLLM_RULES.write_text(json.dumps(vllm_rules(), indent=2) + "\n")
    LIVE_SETTINGS.write_text(json.dumps(sorted(LIVE), indent=2) + "\n")
    schema = json.loads(SCHEMA.read_text())
    schema["properties"]["settings"]["properties"] = settings()
    SCHEMA.write_text(json.dumps(schema, indent=2) + "\n")
