"""What the host store and the disk store have in common."""

import random

import numpy as np
import pytest

from tests.support.tier_stores import PLAIN, SLIDING, content, disk_store, faults, keys_of, load, save
from transfer.tiers.host import HostStore
from transfer.tiers.store import BlockShape


@pytest.fixture(params=["host", "disk"])
def make(request, tmp_path):
    def make(limit=2**20, shape=PLAIN):
        return HostStore(shape, limit) if request.param == "host" else disk_store(tmp_path, limit, shape)

    return make


def test_a_later_turn_and_a_branch_add_only_what_is_new(make):
    store, first = make(), keys_of((1, 100))
    turn, branch = keys_of((1, 100), (2, 10)), keys_of((1, 30), (3, 10))
    assert load(store, first) == 0 and save(store, first)
    assert store.find(turn).lacking == [range(100, 110)] and store.find(branch).lacking == [range(30, 40)]
    assert save(store, turn) and save(store, branch)
    assert [load(store, keys) for keys in (first, turn, branch, keys_of((1, 7)))] == [100, 110, 40, 7]
    assert load(store, keys_of((1, 100), salt=b"another key")) == 0


def test_part_of_a_run_is_read_into_many_small_pages(make):
    store, keys = make(2**24), keys_of((1, 300))
    save(store, keys)
    (run,) = store.find(keys).runs
    memory = np.zeros((2 * 4 * 290, 256), np.uint8)
    assert len(store.read(run, range(5, 295), list(memory[::2]))) == 290 * 8
    assert memory[::2].tobytes() == b"".join(content(keys, block, 1024) for block in range(5, 295))
    assert not memory[1::2].any()


@pytest.mark.parametrize("shape", [SLIDING, BlockShape("only sliding", 256, 0, slides=True)])
def test_a_hit_ends_at_a_resume_point_that_has_its_window(make, shape):
    store = make(shape=shape)
    save(store, keys_of((1, 4)))
    save(store, keys_of((1, 9)))
    assert [load(store, keys_of((1, blocks))) for blocks in (3, 4, 8, 9, 12)] == [0, 4, 4, 9, 9]


def test_two_writers_that_both_found_nothing_keep_both_branches(make):
    store, branches = make(), [keys_of((1, 70), (token, 70)) for token in (2, 3)]
    for keys, found in [(keys, store.find(keys)) for keys in branches]:
        assert save(store, keys, found)
    assert [load(store, keys) for keys in branches] == [140, 140]


def test_the_least_recently_used_goes_first_and_its_tail_before_its_head(make):
    store, (a, b, c) = make(), (keys_of((token, 384)) for token in range(3))
    save(store, a), save(store, b), load(store, a), save(store, c)
    assert load(store, a) == load(store, c) == 384
    assert 0 < load(store, b) < 384


def test_a_sequence_larger_than_the_tier_keeps_its_head(make):
    store, keys = make(), keys_of((1, 2000))
    assert not save(store, keys) and not save(store, keys)
    assert 850 < load(store, keys) < 1024 and not faults(store)


@pytest.mark.parametrize("shape", [PLAIN, SLIDING])
def test_under_any_use_the_limit_holds_and_no_record_outlives_its_head(make, shape):
    store, choose, held = make(2**18, shape), random.Random(5), set()
    store.on_change = lambda address, keys: (held.add if keys else held.discard)(address)
    sequences = [[(0, 5)]]
    for token in range(1, 80):
        sequences.append(
            [*choose.choice(sequences[-8:])[: choose.randint(0, 5)], (token, choose.randint(1, 30))]
        )
        save(store, keys_of(*sequences[-1]))
        load(store, keys_of(*choose.choice(sequences)))
        assert store.used <= store.limit
    store.survey()
    found = [store.find(keys_of(*parts)) for parts in sequences]
    reached = {run.record.address for each in found for run in [*each.runs, each.window] if run}
    assert reached == held and len(held) > 10 and not faults(store)


def test_damaged_host_memory_is_dropped_and_written_again(caplog):
    store, keys = HostStore(PLAIN, 2**20), keys_of((1, 10))
    save(store, keys)
    store.find(keys).runs[0].record.handle[5000] ^= 1
    assert load(store, keys) == load(store, keys) == store.used == 0
    assert faults(store) == {"damaged": 1} and len(caplog.messages) == 1
    assert save(store, keys) and load(store, keys) == 10
