import pytest
import torch

from workers.engines.torch.models.deepseek.arithmetic import best, fixed_sum


def test_ties_go_to_the_earlier_position():
    scores = torch.tensor(
        [[-1.0, -0.0, 0.0, 2.0, 0.0, -torch.inf], [-3.0, -2.0, -2.0, -torch.inf, -2.0, -1.0]]
    )
    assert best(scores, 2).tolist() == [[1, 3], [1, 5]]
    assert best(scores, 3).tolist() == [[1, 2, 3], [1, 2, 5]]


def test_best_is_the_head_of_a_stable_sort():
    scores = torch.randint(-4, 4, (20, 700), generator=torch.Generator().manual_seed(0)) * 1e-3
    order = scores.sort(descending=True, stable=True).indices
    for count in (1, 5, 333, 700):
        assert torch.equal(best(scores, count), order[:, :count].sort().values)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 12, 70])
def test_fixed_sum_counts_every_element_once(size):
    x = torch.randint(1000, (3, size, 2), generator=torch.Generator().manual_seed(size))
    assert torch.equal(fixed_sum(x, 1), x.sum(1, keepdim=True))
