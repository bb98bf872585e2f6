import json
import shutil

import pytest

from orchestrator.chat.deepseek import wording
from orchestrator.chat.deepseek.profiles import PROFILES
from orchestrator.chat.deepseek.vectors import check_vectors
from tests.support.paths import shared
from workers.checkpoint.files import CheckpointError

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo", "reasoning_content": "Hm"}]
THINKING = f"{wording.BOS}<｜User｜>Hi<｜Assistant｜><think>Hm</think>Yo{wording.EOS}"


def write(folder, vector, output):
    (folder / "test_input_1.json").write_text(json.dumps(vector))
    (folder / "test_output_1.txt").write_bytes(output.encode())
    return folder


@pytest.mark.parametrize("profile", ["v4", "v4-0731"])
def test_deepseeks_four_vectors_byte_for_byte(profile):
    assert check_vectors(shared("data", "encoding"), PROFILES[profile]) == 4


@pytest.mark.parametrize("profile", ["v32", "v41"])
def test_another_generations_profile_is_refused(profile):
    with pytest.raises(CheckpointError, match=rf"profile {profile} differs .*test_output_1\.txt.*--profile"):
        check_vectors(shared("data", "encoding"), PROFILES[profile])


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_one_changed_byte_in_any_vector_is_shown(tmp_path, number):
    for name in (f"test_input_{number}.json", f"test_output_{number}.txt"):
        shutil.copyfile(shared("data", "encoding", name), tmp_path / name)
    head, _, tail = (tmp_path / name).read_bytes().rpartition(b"</think>")
    (tmp_path / name).write_bytes(head + b"</think> " + tail)
    with pytest.raises(CheckpointError, match=r"expects .*</think> .* but Baton writes .*</think>\S"):
        check_vectors(tmp_path, PROFILES["v4"])


def test_files_saved_on_windows_pass(tmp_path):
    for path in shared("data", "encoding").iterdir():
        saved = b"\xef\xbb\xbf" + (path.read_bytes() + b"\n").replace(b"\n", b"\r\n")
        (tmp_path / path.name).write_bytes(saved)
    assert check_vectors(tmp_path, PROFILES["v4"]) == 4


def test_a_stated_mode_and_effort_are_held_to(tmp_path):
    vector = {"messages": CHAT, "thinking_mode": "thinking", "reasoning_effort": "max"}
    write(tmp_path, vector, THINKING.replace(wording.BOS, wording.BOS + wording.ABSOLUTE_EFFORT))
    assert check_vectors(tmp_path, PROFILES["v4"]) == 1
    with pytest.raises(CheckpointError, match=r"Absolute maximum.*Beyond maximum"):
        check_vectors(tmp_path, PROFILES["v4-0731"])
    with pytest.raises(CheckpointError):
        check_vectors(write(tmp_path, {"messages": CHAT, "thinking_mode": "chat"}, THINKING), PROFILES["v4"])


def test_a_vector_with_images_is_skipped_aloud(tmp_path, caplog):
    write(tmp_path, [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}], "other")
    assert check_vectors(tmp_path, PROFILES["v41"]) == 0
    assert "does not serve images" in caplog.text


@pytest.mark.parametrize("vector", [[], {}, 5, ["text"], [{"role": "nobody"}]])
def test_a_broken_vector_is_named(tmp_path, vector):
    with pytest.raises(CheckpointError, match=r"test_input_1\.json cannot be read"):
        check_vectors(write(tmp_path, vector, THINKING), PROFILES["v4"])


def test_a_missing_output_is_named(tmp_path):
    (write(tmp_path, CHAT, THINKING) / "test_output_1.txt").unlink()
    with pytest.raises(CheckpointError, match=r"test_output_1\.txt"):
        check_vectors(tmp_path, PROFILES["v4"])
