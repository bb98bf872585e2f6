"""Which pages a sequence holds."""

from dataclasses import replace

import pytest

from transfer.pages.layout import Layout, Plane, Role

KV = Plane("kv", Role.KV, 8, 1, "", ratio=4)
WINDOW = Plane("window", Role.WINDOW, 2, 1, "", lookback=3)
TAIL = Plane("tail", Role.COMPRESSOR, 4, 1, "", ratio=4, lookback=0)


@pytest.mark.parametrize(
    ("length", "kv", "window", "tail"),
    [
        (0, [], [], []),
        (3, [], [0, 1], [0]),
        (4, [0], [0, 1], []),
        (8, [0], [2, 3], []),
        (11, [0], [2, 3, 4, 5], [2]),
        (15, [0, 1], [2, 3, 6, 7], [3]),
    ],
)
def test_a_manifest_has_the_present_state_and_the_last_resume_points(length, kv, window, tail):
    assert list(map(list, Layout((KV, WINDOW, TAIL)).manifest(length).values())) == [kv, window, tail]


def test_a_layout_that_cannot_resume_holds_only_the_present():
    assert list(Layout((KV, WINDOW), resumable=False).manifest(15)["window"]) == [6, 7]


def test_fingerprints_differ_in_the_field_that_does():
    one, other = Layout((KV,)).fingerprint(), Layout((replace(KV, format="fp8"),)).fingerprint()
    assert [key for key in one if one[key] != other[key]] == ["kv.format"]


def test_plane_names_differ():
    with pytest.raises(ValueError, match="must differ"):
        Layout((KV, KV))
