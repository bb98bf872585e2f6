import json
import os
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from orchestrator.chat.deepseek.profiles import PROFILES
from orchestrator.cli.render import render
from tests.support.paths import ROOT, shared
from tests.support.templates import CHATML, write_template_folder

app = typer.Typer()
app.command()(render)


def line(content="Hi", **record):
    body = {"model": "m", "messages": [{"role": "user", "content": content}]}
    return json.dumps({"path": "/v1/chat/completions", "body": body} | record, ensure_ascii=False).encode()


def prompt(content):
    return {"prompt": f"<｜begin▁of▁sentence｜><｜User｜>{content}<｜Assistant｜><think>"}


def run(data, flags=("--profile", "v4")):
    done = CliRunner().invoke(app, flags, input=data, catch_exceptions=False)
    assert done.exit_code == 0
    return [json.loads(row) for row in done.stdout_bytes.splitlines()]


@pytest.mark.parametrize("profile", PROFILES)
def test_every_clients_request_is_rendered(profile):
    data = shared("data", "requests", "shapes.jsonl").read_bytes()
    for record, row in zip(
        map(json.loads, data.splitlines()), run(data, ["--profile", profile]), strict=True
    ):
        endings = {"variant-deepseek-prefix": "</think>1.", "variant-vllm-bench-completions": "Some filler."}
        assert row.get("prompt", "").endswith(endings.get(record["id"], "think>")), (record["id"], row)


def test_files_as_people_save_them():
    text = "a\u2028b\x85c"
    data = b"\xef\xbb\xbf" + line(text) + b"\r\n\r\n" + line("?").replace(b"?", b"\\ud83d")
    assert run(data) == [prompt(text), prompt("\ufffd")]


@pytest.mark.parametrize(
    "bad",
    [
        b"{",
        b"[]",
        b"\xff",
        b"{}",
        b"[" * 100_000,
        line(path="/nowhere"),
        line(body=[]),
        line(body={}),
        line(5),
    ],
    ids=range(9),
)
def test_a_bad_line_gives_an_error_and_the_rest_go_on(bad):
    first, second = run(bad + b"\n" + line())
    assert list(first) == ["error"] and first["error"]
    assert second == prompt("Hi")


def test_a_model_without_weights_gives_its_template_or_profile(tmp_path):
    model = ["--model", str(write_template_folder(tmp_path, CHATML))]
    assert run(line(), model) == [{"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"}]
    assert run(line(), [*model, "--profile", "v4"]) == [prompt("Hi")]
    write_template_folder(tmp_path, None)
    assert "has no chat template" in run(line(), model)[0]["error"]


@pytest.mark.parametrize(("flags", "cause"), [([], "--model"), (["--model", "./absent"], "folder")])
def test_a_model_or_a_profile_is_needed(flags, cause):
    done = CliRunner().invoke(app, flags)
    assert done.exit_code == 2 and cause in done.output


def test_an_unknown_profile_is_refused():
    done = CliRunner().invoke(app, ["--profile", "v5"])
    assert done.exit_code == 2 and "v4-0731" in done.output


def test_the_command_writes_utf8_in_any_locale_and_loads_no_ray_or_torch():
    script = "from orchestrator.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script, "render", "--profile", "v4"],
        input=line("汉"),
        capture_output=True,
        cwd=ROOT,
        env=os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0"},
        check=True,
    )
    assert json.loads(done.stdout) == prompt("汉")
    imported = {row.rpartition(b"|")[2].strip() for row in done.stderr.splitlines()}
    assert b"typer" in imported and not imported & {b"ray", b"torch"}
