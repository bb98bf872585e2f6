"""The Dockerfile's images, as build.sh has built them, serve a request as their own user."""

import contextlib
import json
import os
import subprocess

import httpx
import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from orchestrator.operations.samples import Samples
from tests.support.cluster import START_SECONDS, free_port
from tests.support.network import require_isolation
from tests.support.waiting import wait_for
from workers.engines.torch.kernels import library

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = """
import torch, {0}.version
print(torch.__file__, {0}.version.__file__, {0}.version.PATCHED)
"""


class Container:
    def __init__(self, image):
        if not (folder := os.environ.get("IMAGES")):
            pytest.skip("needs the images: run `make test-image` as root, with buildah and mmdebstrap")
        require_isolation()
        self._buildah = [
            "buildah",
            f"--root={folder}/storage",
            f"--runroot={folder}/run",
            "--storage-driver=overlay",
        ]
        self._name = self._output("from", "--pull-never", f"localhost/{image}")
        self.config = json.loads(self._output("inspect", self._name))["OCIv1"]["config"]

    def _output(self, *arguments):
        return subprocess.check_output([*self._buildah, *arguments], text=True).strip()

    def command(self, command, options=()):
        """It shares this process's network, which has only loopback."""
        return [
            *self._buildah,
            "run",
            "--isolation=chroot",
            "--network=host",
            *options,
            self._name,
            "--",
            *command,
        ]

    def run(self, *command):
        return subprocess.check_output(self.command(command), text=True).strip()

    def close(self):
        self._output("rm", self._name)


@pytest.mark.parametrize(
    ("image", "engine"), [("torch", "torch"), ("own-vllm", "vllm"), ("own-sglang", "sglang")]
)
def test_it_answers_a_chat_through_a_handoff(image, engine, tmp_path):
    port, cached = free_port(), f"models--{MODEL.replace('/', '--')}"
    settings = {"engine": engine, "host": "127.0.0.1", "port": port, "api_keys": "key", "handoff": "always"}
    settings |= {"model": MODEL, "dtype": "float32", "max_length": 256, "threads": 1, "dashboard": False}
    if engine == "vllm":
        settings["vllm_options"] = json.dumps(
            {"enforce_eager": True, "kv_cache_memory_bytes": 2**27}
        ).replace(" ", "")
    else:
        settings["cache_tokens"] = 1024
    options = [f"--env=BATON_{key.upper()}={value}" for key, value in settings.items()]
    options += [
        "--env=HF_HUB_OFFLINE=1",
        f"--volume={HF_HUB_CACHE}/{cached}:/models/huggingface/hub/{cached}:ro",
    ]
    log = tmp_path / "log"
    with contextlib.closing(Container(image)) as container, log.open("w") as output:
        assert container.run("id", "-u") == "1000"
        command = [
            *(container.config.get("Entrypoint") or ()),
            *container.config["Cmd"],
            "--host",
            "127.0.0.1",
        ]
        server = subprocess.Popen(
            container.command(command, options), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            wait_for(
                lambda: server.poll() is not None or "Baton is ready" in log.read_text(),
                log.read_text,
                2 * START_SECONDS,
                period=1,
            )
            assert server.poll() is None
            question = [{"role": "user", "content": "What is the capital of France?"}]
            body = {"model": MODEL, "messages": question, "temperature": 0, "max_tokens": 12}
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}",
                headers={"Authorization": "Bearer key"},
                timeout=300,
                trust_env=False,
            ) as http:
                reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
                assert "Paris" in reply["choices"][0]["message"]["content"]
                wait_for(
                    lambda: Samples(http.get("/metrics").text).total(
                        "baton_prompt_tokens_total", role="prefill"
                    ),
                    "a handoff",
                )
        finally:
            print(log.read_text())
            if server.poll() is None:
                for process in psutil.Process(server.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            server.wait()


def test_the_torch_image_has_the_cpu_kernels():
    load = "from workers.engines.torch.kernels import library; print(library.load().instruction_set)"
    with contextlib.closing(Container("torch")) as container:
        assert container.run("python", "-c", load) == library.instruction_sets()[0]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_users_torch_and_engine_are_left_as_they_are(engine):
    digest = "find /opt/venv -type f -printf '%p %s %Ts\\n' | grep -v '\\.pyc ' | sort | sha256sum"
    with (
        contextlib.closing(Container(f"users-{engine}")) as before,
        contextlib.closing(Container(f"own-{engine}")) as after,
    ):
        assert after.run("sh", "-c", digest) == before.run("sh", "-c", digest)
        packages = "/opt/venv/lib/python3.11/site-packages"
        found = after.run("/opt/baton/bin/python", "-c", ENGINE.format(engine)).splitlines()[-1]
        assert found == f"{packages}/torch/__init__.py {packages}/{engine}/version.py True"
        assert "2.61" in after.run("ray", "--version")
