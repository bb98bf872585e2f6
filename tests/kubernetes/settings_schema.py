"""Writes the config's keys into the chart's schema: `python -m tests.kubernetes.settings_schema`."""

import json

from orchestrator.config.keys import SECRETS
from orchestrator.config.lists import LISTS
from orchestrator.config.settings import Config
from orchestrator.config.vllm_settings import GPU_KEYS
from tests.support.paths import ROOT

SCHEMA = ROOT / "helm" / "baton" / "values.schema.json"
FROM_VALUES = {"prefill", "decode", "routers", "drain_seconds", "tls_dir", *GPU_KEYS, *SECRETS}
FIXED = {"host", "port", "slots", "allow_unauthenticated", "address", "dashboard", "dashboard_port"}


def settings():
    """The schema of each key that the value `settings` takes. As in a config file, null leaves it unset."""
    properties = {}
    for key, field in Config.model_json_schema()["properties"].items():
        if key not in FROM_VALUES | FIXED:
            rule = field.get("anyOf", [field])[0]
            rule = {name: rule[name] for name in rule if name not in ("title", "default", "description")}
            rule["type"] = [rule["type"], *["string"] * (key in LISTS), "null"]
            properties[key] = {"enum": [*rule["enum"], None]} if "enum" in rule else rule
    return properties


if __name__ == "__main__":
    schema = json.loads(SCHEMA.read_text())
    schema["properties"]["settings"]["properties"] = settings()
    SCHEMA.write_text(json.dumps(schema, indent=2) + "\n")
