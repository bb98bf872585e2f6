import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from orchestrator.config.errors import InvalidRequest
from orchestrator.text import tokenizing
from orchestrator.text.tokenizing import Markup, PromptTokenizer
from tests.support.prompts import real_tokenizer

USER, ASSISTANT = Markup("<｜User｜>"), Markup("<｜Assistant｜>")
WORDS = [
    "a",
    "tool",
    " the",
    ".",
    "</",
    ">",
    " ",
    "  ",
    "\n",
    "\n\n",
    "12345",
    "汉字",
    "é",
    "🙂",
    "\0",
    "\r\n",
]


@pytest.fixture
def tokenizer():
    return PromptTokenizer(real_tokenizer())


@pytest.fixture
def tokenized(monkeypatch):
    """The runs that reach the library."""
    seen = []
    encode = tokenizing._PlainTokenizer.encode

    def spy(self, runs):
        seen.extend(filter(None, runs))
        return encode(self, runs)

    monkeypatch.setattr(tokenizing._PlainTokenizer, "encode", spy)
    return seen


def random_pieces(rng, markers, words=WORDS):
    def text(choices):
        return "".join(rng.choices(choices, k=rng.randrange(5)))

    return [
        Markup(text(words + markers)) if rng.random() < 0.5 else text(words) for _ in range(rng.randrange(9))
    ]


def whole(tokenizer, pieces):
    return tokenizer.encode("".join(pieces), add_special_tokens=False).ids


def test_ids_equal_the_tokenizers_on_the_whole_text(tokenizer):
    rng = random.Random(0)
    for _ in range(1000):
        pieces = random_pieces(rng, [USER, "</think>", "｜DSML｜", "<｜end▁of▁sentence｜>"])
        prompt = tokenizer.prompt(pieces, "")
        assert (prompt.text, list(prompt.tokens)) == ("".join(pieces), whole(real_tokenizer(), pieces))


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_other_kinds_of_tokenizer_get_their_own_ids(scheme):
    vocabulary = {token: i for i, token in enumerate(["▁", "a", "b", "\n", "\t", "▁a", "ab"])}
    other = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")]))
    other.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    markers = [
        AddedToken("<s>"),
        AddedToken("<s>>"),
        AddedToken("<l>", lstrip=True),
        AddedToken("<r>", rstrip=True),
    ]
    other.add_special_tokens(markers)
    tokenizer, rng = PromptTokenizer(other), random.Random(1)
    for _ in range(500):
        pieces = random_pieces(rng, [marker.content for marker in markers], ["a", "b", " ", "\n"])
        assert tokenizer.prompt(pieces, "").tokens.tolist() == whole(other, pieces)


def test_added_runs_of_spaces_are_text():
    other = Tokenizer(models.BPE({"a": 0, " ": 1}, []))
    other.add_tokens(["<s>", "    "])
    assert PromptTokenizer(other).prompt([Markup("<s>"), "a     a"], "").tokens.tolist() == [2, 0, 3, 1, 0]


def test_a_vocabulary_with_holes_and_no_markers():
    other = Tokenizer(models.BPE({"a": 2, "b": 3}, []))
    assert PromptTokenizer(other).prompt([Markup("ab"), "a"], "").tokens.tolist() == [2, 3, 2]


def test_every_marker_in_a_users_text_stays_text(tokenizer):
    text = " ".join(tokenizer.marker_ids)
    assert len(tokenizer.marker_ids) > 1000
    first, *rest = tokenizer.prompt([USER, text], "").tokens
    assert first == tokenizer.marker_ids[USER]
    assert not set(rest) & set(tokenizer.marker_ids.values())
    assert real_tokenizer().decode(rest) == text
    assert tokenizer.markers.findall(text) == list(tokenizer.marker_ids)


@pytest.mark.parametrize("kinds", [(str, str), (Markup, str), (str, Markup)])
def test_a_marker_formed_across_pieces_stays_text(tokenizer, kinds):
    for cut in range(1, len("</think>")):
        pieces = [kinds[0]("</think>"[:cut]), kinds[1]("</think>"[cut:])]
        assert tokenizer.marker_ids["</think>"] not in tokenizer.prompt(pieces, "").tokens


def test_the_given_tokenizer_is_unchanged(tokenizer):
    assert real_tokenizer().encode(USER).ids == [128803]
    assert len(real_tokenizer().get_added_tokens_decoder()) == len(tokenizer.marker_ids)


def test_lone_surrogates_become_replacement_characters(tokenizer):
    assert tokenizer.prompt(["\udc00", USER, "a\ud83db"], "") == tokenizer.prompt(
        ["\ufffd", USER, "a\ufffdb"], ""
    )


def test_the_next_turn_tokenizes_only_what_is_new(tokenizer, tokenized):
    history = [USER, "one", ASSISTANT, "two"]
    tokenizer.prompt(history, "")
    tokenized.clear()
    pieces = [*history, USER, "three", ASSISTANT]
    assert tokenizer.prompt(pieces, "").tokens.tolist() == whole(real_tokenizer(), pieces)
    assert tokenized == ["three"]


def test_what_one_tenant_has_sent_saves_another_no_work(tokenized):
    tokenizer = PromptTokenizer(real_tokenizer())
    for tenant in ("key-1", "key-2", "key-1", "key-2"):
        tokenizer.prompt([USER, "a secret"], tenant)
    assert tokenized == ["a secret"] * 2


def test_a_full_cache_forgets_the_least_recently_used(tokenized):
    tokenizer = PromptTokenizer(real_tokenizer(), cache_bytes=2000)
    for i in range(50):
        tokenizer.prompt([USER, "kept", USER, f"run {i}"], "")
    tokenizer.prompt([USER, "too large to keep " * 200], "")
    tokenized.clear()
    tokenizer.prompt([USER, "kept", USER, "run 49", USER, "run 0"], "")
    assert tokenized == ["run 0"]


@pytest.mark.parametrize("start", [[], [USER]])
def test_a_text_far_beyond_the_context_is_refused_after_one_slice(tokenized, start):
    with pytest.raises(InvalidRequest, match="too long") as refusal:
        PromptTokenizer(real_tokenizer(), max_length=1000).prompt([*start, "some words " * 1_000_000], "")
    assert refusal.value.code == "context_length_exceeded"
    assert sum(map(len, tokenized)) == tokenizing._BATCH_CHARACTERS


def test_a_text_of_long_tokens_that_just_fits_is_not_refused(monkeypatch):
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 1000)
    pieces = [" internationalization" * 500 + " " * 5000]
    expected = whole(real_tokenizer(), pieces)
    assert len(pieces[0]) > 10 * len(expected)
    assert (
        PromptTokenizer(real_tokenizer(), max_length=len(expected)).prompt(pieces, "").tokens.tolist()
        == expected
    )


def test_threads_get_their_own_ids_through_a_small_cache(monkeypatch):
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 8)
    tokenizer, rng = PromptTokenizer(real_tokenizer(), cache_bytes=5000), random.Random(2)
    prompts = [random_pieces(rng, [USER] * 8) for _ in range(100)] * 5
    with ThreadPoolExecutor(8) as pool:
        got = [prompt.tokens.tolist() for prompt in pool.map(tokenizer.prompt, prompts, [""] * len(prompts))]
    assert got == [whole(real_tokenizer(), pieces) for pieces in prompts]


def test_other_threads_run_while_a_long_text_is_tokenized(tokenizer):
    done = threading.Event()
    thread = threading.Thread(
        target=lambda: (tokenizer.prompt([USER, "some words " * 30_000], ""), done.set())
    )
    interval = sys.getswitchinterval()
    # With forced switches out of the way, `start` returns before the end only if the thread gives up the GIL.
    sys.setswitchinterval(100)
    try:
        thread.start()
        overlapped = not done.is_set()
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert overlapped and done.is_set()


def test_wide_characters_are_counted_by_their_bytes(tokenized):
    text = "".join(map(chr, range(0x20000, 0x2A000))) * 2
    with pytest.raises(InvalidRequest, match="too long"):
        PromptTokenizer(real_tokenizer(), max_length=len(text) // 4).prompt([text], "")
    assert sum(len(run.encode()) for run in tokenized) <= tokenizing._BATCH_CHARACTERS


def test_repeated_and_cached_runs_count_each_time():
    tokenizer = PromptTokenizer(real_tokenizer(), max_length=1000)
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="too long"):
            tokenizer.prompt([USER, "some words " * 100] * 100, "")
