import random

from orchestrator.text.stop_strings import StopStrings


def test_the_first_stop_to_be_completed_wins_however_the_text_is_split():
    rng = random.Random(0)
    for _ in range(3000):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 3))]
        text = "".join(rng.choices("abcd", k=20))
        expected = text, None
        for end in range(len(text) + 1):
            if ending := [stop for stop in stops if text[:end].endswith(stop)]:
                stop = max(ending, key=len)
                expected = text[: end - len(stop)], stop
                break
        finder, passed, at = StopStrings(stops), "", 0
        while at < len(text) and not finder.found:
            size = rng.randint(1, 6)
            passed, at = passed + finder.feed(text[at : at + size]), at + size
        assert (passed if finder.found else passed + finder.flush(), finder.found) == expected


def test_only_what_may_begin_a_stop_is_held_back():
    finder = StopStrings(["END"])
    assert [finder.feed(piece) for piece in ("Every E", "N", "E", "ND!")] == ["Every ", "", "EN", ""]
    assert finder.flush() == "!"
