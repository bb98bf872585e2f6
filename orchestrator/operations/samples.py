"""Reads figures out of Prometheus text."""

from prometheus_client.parser import text_string_to_metric_families


class Samples:
    def __init__(self, *texts: str) -> None:
        families = (family for text in texts for family in text_string_to_metric_families(text))
        self.all = [sample for family in families for sample in family.samples]

    def total(self, name: str, /, **labels: str) -> float:
        """The sum of the samples of that name that have these labels."""
        return sum(s.value for s in self.all if s.name == name and labels.items() <= s.labels.items())

    def totals_by(self, label: str, name: str) -> dict[str, float]:
        values = dict.fromkeys(sample.labels[label] for sample in self.all if sample.name == name)
        return {value: self.total(name, **{label: value}) for value in values}
