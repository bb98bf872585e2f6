import os
import random
import re
from pathlib import Path

import pytest

from orchestrator.config.errors import ConfigError
from orchestrator.config.keys_file import MAX_BYTES, NamedKey, parse_keys, read_keys_file
from tests.support.paths import ROOT

PATH = Path("keys.yaml")
CLEAN = "keys:\n  - name: Zoë\n    key: SECRET\n    tokens_per_minute: 100000\n"


def parse(content, taken=()):
    return parse_keys(content.encode() if isinstance(content, str) else content, PATH, taken)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "---\n# Ours\n" + CLEAN.replace("\n", "  # why\n").rstrip(),
        CLEAN.replace("SECRET", "' SECRET '").replace("100000", '"100000"'),
        CLEAN.replace("SECRET", "|\n      SECRET"),
        CLEAN.replace("100000", "100,000").replace("tokens_per_minute", "tokens-per-minute"),
        CLEAN.replace("100000", "100_000.0") + "    max_requests:\n    priority: null\n",
        '{\n\t"keys": [{"name": "Zo\\u00eb", "key": "SECRET", "tokens_per_minute": 100000}]\n}',
    ],
)
def test_the_file_as_people_save_it(content):
    assert parse(content) == [NamedKey("Zoë", "SECRET", tokens_per_minute=100000)]


@pytest.mark.parametrize(
    "text", ["12345", "007", "1e5", "0x1F", "1_000", "3.10", "12:30", "no", "2026-01-01"]
)
def test_keys_and_names_keep_their_spelling(text):
    assert parse(f"keys:\n- name: {text}\n  key: {text}") == [NamedKey(text, text)]


def test_entries_can_share_limits():
    text = """keys:
    - &a {name: a, key: A, max_requests: 2}
    - &b {<<: *a, name: b, key: B, priority: -1}
    - {<<: *b, name: c, key: C}
    """
    assert parse(text)[1:] == [NamedKey("b", "B", 2, None, -1), NamedKey("c", "C", 2, None, -1)]


@pytest.mark.parametrize(
    ("content", "line", "said"),
    [
        ("", 1, "`keys: []` for none"),
        ("# None\nkeys:\n", 2, "`keys: []` for none"),
        ("- name: a\n  key: SECRET", 1, "write `keys:`"),
        ("SECRET", 1, "write `keys:`"),
        ("keys:\n  a: SECRET", 2, "write `keys:`"),
        (CLEAN + "  - SECRET2", 5, "must have `name:` and `key:`"),
        (CLEAN + "  - name: b", 5, "needs a key"),
        (CLEAN + "  - name: b\n    key: #SECRET", 5, "put that in quotes"),
        (CLEAN + "  - name: b\n    key: *SECRET", 6, "not valid YAML"),
        (CLEAN + "  - name: b\n    key: !SECRET", 6, "the key is empty"),
        (CLEAN + "  - name: b\n    key: ${SECRET}", 6, "write the key itself"),
        (CLEAN + "  - name: b\n    key: $SECRET", 6, "write the key itself"),
        (CLEAN + "  - name: b\n    key: '{{SECRET}}'", 6, "write the key itself"),
        (CLEAN + "  - name: b\n    key: os.environ/SECRET", 6, "write the key itself"),
        (CLEAN + "  - name: b\n    key: !env SECRET", 6, "write the key itself"),
        (CLEAN + "  - name: b\n    key: 'SECRET\n\n\n", 6, "not valid YAML"),
        (CLEAN + "  - name: b\n    key:SECRET\n    priority: 1", 6, "not valid YAML"),
        (CLEAN + "  - {name: b, key:SECRET}", 5, "no such field"),
        (CLEAN + "  - name: b\n    key: \u201cSECRET\u201d", 6, "typographic"),
        (CLEAN + "  - name: b\n    key: [SECRET]", 6, "one value"),
        (CLEAN + "  - name: b\n    key: SECRET", 6, "line 3 has the same key"),
        (CLEAN + "  - name: Zoë\n    key: SECRET2", 5, "line 2 has the same name"),
        (CLEAN + "    name: b\n    key: SECRET2", 5, "given twice"),
        (CLEAN + "    max_request: 3", 5, "did you mean max_requests?"),
        (CLEAN + "    max_requests: 0", 5, "leave it out for no limit"),
        (CLEAN + "    max_requests: 1.5", 5, "whole number"),
        (CLEAN + "    max_requests: yes", 5, "whole number"),
        (CLEAN + "    priority: high", 5, "whole number"),
        (CLEAN + "    priority: 2147483648", 5, "32 bits"),
        (CLEAN + "\tpriority: 1", 5, "not tabs"),
        (CLEAN + "\0", 5, "control character"),
        (CLEAN + "---\nkeys: []", 5, "not valid YAML"),
        (CLEAN.replace("100000", "1.000"), 4, "whole number"),
        (CLEAN.encode("latin-1"), 2, "not UTF-8"),
        (CLEAN.replace("Zoë", "admin"), 2, "Baton's own"),
        (CLEAN.replace("Zoë", "(probe)"), 2, "Baton's own"),
        (CLEAN.replace("Zoë", "key-1"), 2, "--api-keys has this name"),
        (CLEAN.replace("Zoë", '"a\\nb"'), 2, "printable"),
    ],
)
def test_a_mistake_names_its_line_and_no_key(content, line, said):
    with pytest.raises(ConfigError, match=rf"keys\.yaml, line {line}: .*{re.escape(said)}") as caught:
        parse(content, taken={"key-1"})
    assert "SECRET" not in str(caught.value)


def test_no_edit_gives_any_other_error():
    chance, refused = random.Random(0), 0
    for _ in range(400):
        text = list(CLEAN)
        for _ in range(3):
            text[chance.randrange(len(text))] = chance.choice(
                [*"\n\t :-[]{}&*!|>'\"#%?,\\", "", "<<: ", "\\U"]
            )
        try:
            parse("".join(text))
        except ConfigError as error:
            refused += bool(re.search(r"line \d+: ", str(error))) and "SECRET" not in str(error)
        else:
            refused += 1
    assert refused == 400


def test_a_file_that_cannot_serve_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "large").write_bytes(b"#" * (MAX_BYTES + 1))
    (tmp_path / "open").write_text(CLEAN)
    (tmp_path / "open").chmod(0o666)
    cases = {"absent": "No such file", "pipe": "not a plain file", "large": "1 MiB", "open": "chmod o-w"}
    for name, said in cases.items():
        with pytest.raises(ConfigError, match=said):
            read_keys_file(tmp_path / name)


def test_the_manuals_example():
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/operate/keys.md").read_text(), re.DOTALL)[1]
    assert [(key.name, key.max_requests) for key in parse(example)] == [("search", None), ("evals", 8)]
