import re

import pytest

from orchestrator.chat.tool_formats.recording import Recording, reading
from tests.support.dsml import CASES, checked, token_texts

SPELLINGS = {
    "v32": lambda text: text.replace("tool_calls", "function_calls"),
    "v4": lambda text: text.replace("function_calls", "tool_calls"),
    "v41": lambda text: re.sub(r"(DSML[|｜])(?:tool_|function_)?(calls|invoke|parameter)", r"\1 \2", text),
    "ascii": lambda text: text.replace("｜DSML｜", "|DSML|"),
    "doubled": lambda text: text.replace("｜DSML｜", "｜｜DSML｜｜"),
}

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']}-{case['kind']}")


def assert_expected(events, expect):
    result = reading(events)
    if expect["outcome"] == "ok":
        assert result == expect
    else:
        assert result["outcome"] == "malformed"
        assert result["calls"] == expect["calls"][: len(result["calls"])]
        assert expect["content"].startswith(result["content"])
        assert result["reasoning"] == expect["reasoning"]


@every_case
def test_a_case_reads_the_same_however_it_is_spelled_and_split(case):
    record = Recording(**case)
    outputs = {case["output"]}
    if "DSML｜" in case["output"] or "DSML|" in case["output"]:
        outputs |= {respell(case["output"]) for respell in SPELLINGS.values()}
    for output in outputs:
        whole = checked(record.events([output]))
        assert_expected(whole, case["expect"])
        splits = [(output[:at], output[at:]) for at in range(len(output))]
        for chunks in [list(output), token_texts(output), *splits]:
            assert checked(record.events(chunks)) == whole, chunks


@every_case
def test_a_case_cut_anywhere_leaks_nothing_and_invents_no_call(case):
    output, calls = case["output"], case["expect"]["calls"]
    record = Recording(**case | {"engine_finish": "length"})
    for end in range(len(output)):
        result = reading(checked(record.events([output[:end]])))
        assert result["calls"] == calls[: len(result["calls"])]
