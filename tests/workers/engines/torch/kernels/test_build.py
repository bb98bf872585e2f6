import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.engines import random_tokens, request, running
from tests.support.paths import ROOT
from tests.support.tiny_llama import write_tiny_llama
from workers.engines.torch.kernels import build, library

STRICT = ["-Wall", "-Wextra", "-Werror"]


def needs(compiler):
    return pytest.mark.skipif(not shutil.which(compiler), reason=f"needs {compiler}")


@pytest.fixture
def reload():
    """The next `library.load` looks anew, as does the one after the test."""
    library.load.cache_clear()
    yield
    library.load.cache_clear()


@needs("gcc")
@pytest.mark.skipif(not library.instruction_sets(), reason="needs AVX2 or 64-bit ARM")
def test_the_install_has_built_them_and_the_best_is_chosen():
    assert library.load().instruction_set == library.instruction_sets()[0]


def test_a_cpu_gets_only_what_it_can_run(monkeypatch):
    monkeypatch.setattr(library.platform, "machine", lambda: "x86_64")
    features = {"avx512_f": True, "avx2": True, "fma3": True, "f16c": True}
    monkeypatch.setattr(library.torch.cpu, "get_capabilities", lambda: features)
    for lost, left in [("amx", ["avx512", "avx2"]), ("avx512_f", ["avx2"]), ("fma3", [])]:
        features[lost] = False
        assert library.instruction_sets() == left


async def test_a_stale_library_is_not_used_and_the_log_says_so_once(tmp_path, monkeypatch, caplog, reload):
    model, asked = write_tiny_llama(tmp_path / "model"), request(random_tokens(20))
    async with running(model) as driver:
        before, answer = driver.engine, await driver.generate(asked)
    async with running(model, deterministic=False) as driver:
        loose = driver.engine.answer_identity
    if not before.runner.options.kernels:
        pytest.skip("needs the kernels")
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "c"))
    with (build.SOURCES / "vector.h").open("a") as file:
        file.write("\n")
    library.load.cache_clear()

    async with running(model) as driver, running(model):
        assert (await driver.generate(asked)).tokens == answer.tokens
    (said,) = caplog.messages
    assert "run on torch" in said and "python -m workers.engines.torch.kernels.build" in said
    assert before.identity == {**driver.engine.identity, "kernels": library.VERSION}
    assert driver.engine.answer_identity != before.answer_identity
    assert "kernels" not in loose


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "no-such-cc"), ("false", "false failed")])
def test_a_failed_build_names_the_cause_and_leaves_nothing(tmp_path, compiler, cause):
    (tmp_path / "avx2-stale.so").touch()
    with pytest.raises(build.BuildError, match=cause):
        build.build(tmp_path, "x86_64", [compiler])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.full
@needs("aarch64-linux-gnu-gcc")
def test_they_compile_for_arm(tmp_path):
    (built,) = build.build(tmp_path, "aarch64", ["aarch64-linux-gnu-gcc", *STRICT])
    assert built.read_bytes()[18] == 183  # ELF's number for AArch64


@pytest.mark.full
@needs("gcc")
@needs("aarch64-linux-gnu-gcc")
@needs("qemu-aarch64")
@pytest.mark.skipif("avx2" not in library.instruction_sets(), reason="needs AVX2")
def test_an_emulated_arm_gives_the_bits_of_x86(tmp_path):
    """The fingerprint does not tell them apart."""

    def results(compiler, flags, *emulator):
        source, program = Path(__file__).with_name("results.c"), tmp_path / compiler
        flags = [*build.FLAGS.split(), *flags.split(), "-I", build.SOURCES]
        subprocess.run([compiler, *flags, source, "-lm", "-o", program], check=True)
        return np.frombuffer(subprocess.check_output([*emulator, program]), np.float32)

    x86 = results("gcc", build.INSTRUCTION_SETS["x86_64"]["avx2"])
    arm = results("aarch64-linux-gnu-gcc", "-static", "qemu-aarch64")
    assert np.isfinite(x86).all() and len(np.unique(x86)) > 30_000
    assert arm.tobytes() == x86.tobytes()


@pytest.mark.full
@needs("gcc")
def test_the_kernels_tests_pass_under_the_sanitizers(tmp_path):
    sanitized = ["gcc", *STRICT, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    build.build(tmp_path, compiler=sanitized)
    first = [
        subprocess.check_output(["gcc", f"-print-file-name=lib{n}.so"], text=True) for n in ("asan", "stdc++")
    ]
    variables = {
        "SANITIZED_KERNELS": str(tmp_path),
        "LD_PRELOAD": " ".join(map(str.strip, first)),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in ("matrix", "decoder", "sparse")]
    command = [sys.executable, "-m", "pytest", "-qs", *tests]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
