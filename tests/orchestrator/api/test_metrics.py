from prometheus_client import Histogram

from orchestrator.api.metrics import _SECONDS, TokenMetrics


def test_the_gaps_read_as_the_librarys_own_histogram():
    ours = TokenMetrics()
    theirs = Histogram("baton_time_between_tokens_seconds", "", buckets=_SECONDS, registry=None)
    ours.count_first(1)
    for gap in (0, 0.005, 0.0051, 1, 1, 300, 301):
        ours.count_later(gap)
        theirs.observe(gap)
    gaps, tokens = ours.collect()
    assert gaps.samples == [each for each in theirs.collect()[0].samples if "_created" not in each.name]
    assert [(each.name, each.value) for each in tokens.samples] == [("baton_output_tokens_total", 8)]
