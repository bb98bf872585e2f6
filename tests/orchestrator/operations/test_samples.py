from orchestrator.operations.samples import Samples


def test_samples_are_summed_by_name_and_labels_over_several_texts():
    samples = Samples('a{k="x",w="1"} 1\na{k="y",w="1"} 2\nab{k="z"} 8\n', 'a{k="x",w="2"} 4\n')
    assert (samples.total("a"), samples.total("a", k="x"), samples.total("b")) == (7, 5, 0)
    assert samples.totals_by("k", "a") == {"x": 5, "y": 2}
