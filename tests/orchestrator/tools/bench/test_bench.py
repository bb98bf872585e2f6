import asyncio
from xml.etree import ElementTree

import pytest

from orchestrator.cli.bench import bench
from orchestrator.tools.bench.figures import Limits, figures
from orchestrator.tools.bench.plot import Series, plot
from orchestrator.tools.client.answer import Answer
from orchestrator.tools.client.streaming import CHAT, Target, connect
from tests.support.foreign import Say, foreign, invoke, solve
from tests.support.scripted import scripted_router, write_v4_folder

SVG = "{http://www.w3.org/2000/svg}"


def streamed(began, *chunks):
    """An answer from chunks, each with its time and the count of tokens so far."""
    answer = Answer(began=began, ended=chunks[-1][0])
    answer.take({"choices": [{"delta": {"role": "assistant", "content": ""}}]}, began)
    for now, text, count in chunks:
        usage = {"prompt_tokens": 100, "completion_tokens": count, "prompt_cache_hit_tokens": 25}
        answer.take({"choices": [{"delta": {"content": text}}], "usage": usage}, now)
    return answer


def test_a_token_that_comes_in_two_chunks_arrives_once():
    assert streamed(0, (1, "", 1), (1.1, "a", 1), (2, "b", 2), (2.1, "c", 2)).arrivals == [1, 2]


def test_a_count_that_stays_at_zero_hides_no_token():
    assert streamed(0, (1, "a", 0), (2, "b", 0), (3, "c", 3)).arrivals == [1, 2, 3]


def test_figures_from_known_times():
    quick = streamed(0, (1, "a", 1), (1.5, "", 2), (2, "b", 3))
    slow_start = streamed(2, (5, "a", 1), (6, "bcd", 4), (7, "e", 5))
    slow_tokens = streamed(0, (2, "a", 1), (6, "b", 2))
    failed = Answer(began=6, ended=10, arrivals=[7, 9], error="gone")
    found = figures([[quick, slow_start], [slow_tokens, failed]], Limits(first_token=2, per_token=1))
    assert (found["requests"], found["failed"], found["errors"]) == (4, 1, {"gone": 1})
    assert (found["input_tokens"], found["cached_tokens"], found["output_tokens"]) == (300, 75, 10)
    assert (found["seconds"], found["output_tokens_per_second"], found["requests_per_second"]) == (10, 1, 0.3)
    assert found["goodput"] == {"share": 0.25, "requests_per_second": 0.1, "output_tokens_per_second": 0.3}
    latency = found["latency"]
    assert latency["first_token"] == pytest.approx({"mean": 2, "p50": 2, "p90": 2.8, "p99": 2.98, "max": 3})
    assert latency["gap"] == pytest.approx({"mean": 1.4, "p50": 1, "p90": 2.8, "p99": 3.88, "max": 4})
    assert (latency["later_first_token"]["mean"], latency["per_token"]["p50"]) == (3, 0.5)
    assert (latency["per_token"]["max"], latency["request"]["max"]) == (4, 6)


@pytest.mark.parametrize(
    "refused", [(), ("prompt", "ignore_eos", "continuous_usage_stats")], ids=["text", "chat"]
)
def test_fixed_lengths(tmp_path, refused):
    with foreign(refused=refused, models=("<b>&\x07",)) as server:
        flags = "--concurrency=3", "--input-tokens=50", "--output-tokens=7", "--max-first-token=0"
        result = invoke(bench, server.url, *flags, f"--plot={tmp_path / 'plot.svg'}")
    found = result.report
    assert result.exit_code == 0 and server.most_running <= 3
    assert (found["requests"], found["input_tokens"], found["output_tokens"]) == (6, 300, 42)
    assert found["latency"]["first_token"]["p50"] >= 0.001 and found["goodput"]["share"] == 0
    assert len({str(body) for body in server.bodies[-6:]}) == 6
    picture = ElementTree.parse(tmp_path / "plot.svg")
    assert picture.find(f"{SVG}title").text.startswith(r"<b>&\x07")
    assert len(picture.findall(f"{SVG}polyline")) == 2


def test_the_eight_servers_of_a_comparison_can_be_told_apart_in_its_picture():
    picture = ElementTree.fromstring(plot("load", [Series(f"server {n}", 10, {}) for n in range(8)]))
    _, *bars = picture.findall(f"{SVG}rect")
    names = [text for text in picture.findall(f"{SVG}text") if text.text.startswith("server")]
    assert len({bar.get("fill") for bar in bars}) == 8
    ends = [float(bar.get("y")) + float(bar.get("height")) for bar in bars]
    tops = [float(name.get("y")) - float(picture.get("font-size")) for name in names]
    for end, below in zip(ends, [*tops[1:], float(picture.get("viewBox").split()[-1])], strict=True):
        assert end <= below


def test_agents_resend_their_history_with_its_reasoning():
    with foreign(reasoning="reasoning", cache="shared") as server:
        flags = "--sessions=1", "--turns=3", "--input-tokens=100", "--turn-tokens=10", "--output-tokens=2"
        found = invoke(bench, server.url, "--workload=agent", *flags).report
    first, second, third = (body["messages"] for body in server.bodies[-3:])
    assert (third[:3], second[:1]) == (second, first)
    assert third[3] == {"role": "assistant", "content": "xx", "reasoning_content": "Hm."}
    assert (found["input_tokens"], found["cached_tokens"]) == (100 + 111 + 122, 2 * 97)


def test_without_usage_chunks_are_counted():
    with foreign(usage=False) as server:
        result = invoke(bench, server.url, "--sessions=2", "--output-tokens=5")
    assert (result.report["input_tokens"], result.report["output_tokens"]) == (None, 10)
    assert "no usage" in result.stderr
    assert result.report["workload"]["clients"] == 2 and "workload, 2 clients" in result.stderr


def test_failed_requests_earn_nothing(tmp_path):
    with foreign(
        answer=lambda body: Say("abc", cut=True) if body["max_tokens"] > 2 else solve(body)
    ) as server:
        result = invoke(bench, server.url, "--sessions=2", f"--plot={tmp_path / 'plot.svg'}")
    assert (result.exit_code, result.report["failed"], result.report["output_tokens"]) == (1, 2, 0)
    assert "Failed 2 times: the stream ended" in result.stderr


def test_against_batons_router_the_lengths_are_exact(tmp_path):
    with scripted_router(write_v4_folder(tmp_path), profile="v4-0731") as router:
        found = invoke(bench, router.url, "--sessions=200", "--output-tokens=9").report
        assert {len(request.prompt) for request in router.backend.requests[-200:]} == {192}
    assert (found["failed"], found["input_tokens"], found["output_tokens"]) == (0, 200 * 192, 200 * 9)


def test_against_batons_chat_route_each_token_arrives_once(tmp_path):
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 3,
        "ignore_eos": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }

    async def ask(url):
        async with connect(Target(url)) as client:
            return await client.ask(CHAT, body)

    with scripted_router(write_v4_folder(tmp_path), profile="v4-0731") as router:
        answer = asyncio.run(ask(router.url))
    assert (answer.error, answer.tokens, len(answer.arrivals)) == (None, 3, 3)
