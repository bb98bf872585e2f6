"""A checkpoint's sampling defaults."""

import json

import pytest

from orchestrator.chat.model import load_model
from orchestrator.config.settings import Config
from tests.support.api import BODIES
from tests.support.scripted import scripted_router, write_v4_folder
from workers.checkpoint.files import CheckpointError


def folder_with(path, **generation):
    folder = write_v4_folder(path)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def defaults(folder, on):
    return load_model(Config(model=str(folder), profile="v4", checkpoint_sampling=on).api()).sampling_defaults


def test_they_fill_in_only_what_a_request_leaves_out(tmp_path):
    folder = folder_with(tmp_path, temperature=0.6, top_p=0.9, top_k=20, min_p=None, max_new_tokens=2)
    with scripted_router(folder, profile="v4", checkpoint_sampling=True) as router:
        for path, body in BODIES.items():
            router.backend.reset()
            router.http.post(path, json=body | {"top_p": 1, "top_k": None}).raise_for_status()
            sampling = router.backend.requests[-1].sampling
            assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p) == (0.6, 1, 20, 0)


def test_a_checkpoint_that_does_not_sample_is_greedy_once_the_switch_is_on(tmp_path):
    folder = folder_with(tmp_path, do_sample=False, temperature=0.7)
    assert (defaults(folder, True), defaults(folder, False)) == ({"temperature": 0}, {})


@pytest.mark.parametrize("bad", [{"temperature": 3}, {"top_k": 1.5}, {"top_p": "0.9"}])
def test_a_bad_default_stops_the_start(tmp_path, bad):
    with pytest.raises(CheckpointError, match=f"sets {next(iter(bad))} to"):
        defaults(folder_with(tmp_path, **bad), True)
