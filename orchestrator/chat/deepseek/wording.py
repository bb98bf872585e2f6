# ruff: noqa: E501
"""The markers and fixed paragraphs of DeepSeek's formats. The text is DeepSeek's, and every byte counts."""

from orchestrator.chat.tool_formats.dsml.dialects import Dialect

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
SYSTEM = "<｜System｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
REMINDER = "<｜latest_reminder｜>"
ACTION = "<｜action｜>"

ABSOLUTE_EFFORT = """\
Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.

"""

BEYOND_EFFORT = """\
Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.

"""

SCHEMA = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
ANY_JSON = SCHEMA + '{"type": "json_object"}'
V4_ANY_JSON = "You are a helpful assistant designed to output JSON.\n## Response Format:\n\nReply with JSON object ONLY."


def numeric_effort(level: int) -> str:
    return (
        f"Reasoning Effort: {level} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
    )


def v4_tools(dialect: Dialect) -> tuple[str, str]:
    """What stands before and after the tool definitions."""
    before = f"""\
## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "{dialect.calls_open}" block like the following:

{_example(dialect, "$TOOL_NAME")}

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
    return (
        before,
        "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n",
    )


def v32_tools(dialect: Dialect) -> tuple[str, str]:
    """What stands before and after the tool definitions."""
    before = f"""\
## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "{dialect.calls_open}" block like the following as part of your reply to the user:
{_example(dialect, "$FUNCTION_NAME")}

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

{dialect.calls_open}
...
{dialect.calls_close}

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
"""
    return before, "\n</functions>\n"


def _example(dialect: Dialect, name: str) -> str:
    parameter = dialect.parameter_open("$PARAMETER_NAME", string=True).replace('"true"', '"true|false"')
    return f"""\
{dialect.calls_open}
{dialect.invoke_open(name)}
{parameter}$PARAMETER_VALUE{dialect.parameter_close}
...
{dialect.invoke_close}
{dialect.invoke_open(name + "2")}
...
{dialect.invoke_close}
{dialect.calls_close}"""
