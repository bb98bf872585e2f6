import json

import pytest

from tests.support.scripted import call_block

SESSION = """
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const tools = {
  tides: tool({
    inputSchema: z.object({ harbour: z.string(), days: z.number().int().optional() }),
    execute: async ({ harbour }) => `High water at ${harbour} is at noon`,
  }),
};
const messages = [], replies = [];
for (const [ask, content] of [[generateText, "Oban?"], [streamText, "Ayr?"], [generateText, "Thanks"]]) {
  messages.push({ role: "user", content });
  const result = await ask({ ...settings, tools, messages, stopWhen: stepCountIs(3), maxRetries: 0 });
  messages.push(...(await result.responseMessages));
  const last = (await result.steps).at(-1);
  replies.push([last.reasoningText, last.text]);
}
console.log(JSON.stringify(replies));
"""


@pytest.mark.parametrize("provider", ["@ai-sdk/openai-compatible", "@ai-sdk/openai"])
def test_a_session_keeps_its_reasoning_and_calls_whole_or_streamed(machine, documented, backend, provider):
    answers = [
        "Look it up.</think>" + call_block("tides", harbour="Oban"),
        "It says noon.</think>At noon.",
        "Once more.</think>One moment." + call_block("tides", harbour="Ayr"),
        "The same.</think>Also at noon.",
        "Be kind.</think>Any time.",
    ]
    backend.say(*answers)
    [set_up] = [block for block in documented("js") if f'"{provider}"' in block]
    replies = json.loads(machine.run_script(set_up + SESSION).splitlines()[-1])

    assert replies == [answers[turn].split("</think>") for turn in (1, 3, 4)]
    prompts = backend.prompts
    for before, answer, after in zip(prompts[:-1], answers[:-1], prompts[1:], strict=True):
        assert after.startswith(before + answer)
    assert "<tool_result>High water at Ayr is at noon</tool_result>" in prompts[-1]
