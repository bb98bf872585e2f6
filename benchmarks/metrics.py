"""Reading a server's own figures."""

from prometheus_client.parser import text_string_to_metric_families


def total(page: bytes, name: str) -> float:
    """The sum over all labels of the samples with this name, in a page of Prometheus text."""
    families = text_string_to_metric_families(page.decode())
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)
