import pytest

from orchestrator.chat.conversation import ToolChoice
from tests.support.dsml import CASES, DIALECTS, block
from tests.support.grammars import (
    SCHEMAS,
    real,
    request,
)


@pytest.mark.parametrize(("dialect", "strict"), [("v32", False), ("v4", True), ("v41", True)])
def test_well_formed_calls_in_real_tokens_are_never_overruled(dialect, strict):
    conversation = request({name: pair[0] for name, pair in SCHEMAS.items()}, strict=strict, thinking=True)
    calls = [(name, arguments) for name, (_, arguments) in SCHEMAS.items() if arguments is not None]
    for json_body in (False, True):
        text = "Is 2 <3? DSML.</think>A | b <\n" + block(calls, DIALECTS[dialect], json_body=json_body)
        assert real().admits(conversation, text, DIALECTS[dialect])


def test_the_well_formed_cases_are_never_overruled():
    kinds = {"plain_text", "reasoning", "single_call", "parallel_calls", "no_params", "typed_values"}
    kinds |= {"json_body", "value_chars", "param_named_arguments", "prose_lookalike", "tool_choice_none"}
    for case in (case for case in CASES if case["kind"] in kinds and case["tools"]):
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case["tools"]}
        conversation = request(
            schemas, ToolChoice(case["tool_choice"]), strict=True, thinking=case["thinking"]
        )
        assert real().admits(conversation, case["output"], DIALECTS[case["dialect"]]), case["id"]
