"""The scheduler under seeded random load, with a model that writes each token's prefix hash to its slot."""

import random
from collections import Counter, defaultdict
from itertools import count

import pytest

from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import PrefillJob
from workers.api.config import EngineConfig
from workers.engines.base.sequence import State
from workers.engines.torch.hardware import pool_sizes
from workers.engines.torch.paging import Paging, fresh_span, step_span
from workers.engines.torch.scheduler import Scheduler
from workers.engines.torch.sequence import PagedSequence

KV = Plane("kv", Role.KV, 4, 1, "")
WINDOW = Plane("window", Role.WINDOW, 2, 1, "", lookback=5)
LAYOUTS = [
    Layout((KV,)),
    Layout((WINDOW,)),
    Layout(
        (
            WINDOW,
            Plane("compressed", Role.KV, 8, 1, "", ratio=4),
            Plane("overlapping tail", Role.COMPRESSOR, 4, 1, "", ratio=4, lookback=4),
            Plane("tail", Role.COMPRESSOR, 4, 1, "", ratio=2, lookback=0),
        )
    ),
]
CAPACITY = 48
JOB = PrefillJob("", Prefix([]), 0, pytest.fail, pytest.fail)


def needed(plane, length):
    """The tokens whose slots a model reads to go on from `length`."""
    grouped = length - length % plane.ratio
    return range(max(0, grouped - plane.lookback), length) if plane.slides else range(grouped)


class World:
    def __init__(self, layout, seed=0, chunk_tokens=8, max_sequences=4):
        self.layout, self.random, self.ids = layout, random.Random(seed), count()
        config = EngineConfig("", chunk_tokens=chunk_tokens, max_sequences=max_sequences)
        self.paging = Paging(layout, pool_sizes(layout, CAPACITY, config), lambda: self.scheduler.grant())
        self.scheduler = Scheduler(self.paging, chunk_tokens, max_sequences)
        self.memory = defaultdict(dict)
        self.goals, self.reserving, self.quarantined, self.leases = {}, [], [], defaultdict(set)
        self.seen = Counter()

    def prefix(self):
        tokens = [1] * self.random.randrange(20) + self.random.choices((1, 2), k=self.random.randrange(1, 20))
        return Prefix(tokens, self.random.choice((b"", b"", b"salt")))

    def add(self, prefix, answer=1, **fields):
        sequence = PagedSequence(str(next(self.ids)), prefix, state=State.PREFILLING, **fields)
        self.goals[sequence] = min(CAPACITY, len(prefix) + answer)
        self.scheduler.enqueue(sequence)
        return sequence

    def reserve(self, prefix):
        self.reserving.append(sequence := PagedSequence(str(next(self.ids)), prefix, state=State.RESERVING))
        self.scheduler.enqueue(sequence)
        self.scheduler.grant()
        return sequence

    def end(self, sequence):
        del self.goals[sequence]
        self.scheduler.remove(sequence)

    def settle(self, sequence, commit):
        self.reserving.remove(sequence)
        if (reservation := sequence.reservation) is None:
            self.scheduler.remove(sequence)
            return
        for plane in self.layout.planes:
            assert sorted([*reservation.hits[plane.name], *reservation.empty[plane.name]]) == list(
                self.layout.manifest(reservation.length)[plane.name]
            )
            written = needed(plane, reservation.length).stop
            for index, page in reservation.empty[plane.name].items():
                tokens = range(index * plane.page_tokens, plane.page_end(index, written))
                self.memory[plane.name, page] = {t: commit and sequence.prefix.hash(t + 1) for t in tokens}
        if commit:
            self.goals[sequence] = min(CAPACITY, len(sequence.prefix) + self.random.randrange(1, 30))
            sequence.move_to(State.PREFILLING)
            self.scheduler.adopt(sequence)
        else:
            sequence.move_to(State.QUARANTINED)
            self.scheduler.quarantine(sequence)
            self.quarantined.append(sequence)

    def unpin(self, job):
        if job in self.goals:
            self.end(job)
        for name, page in self.leases.pop(job):
            self.paging.pools[name].unpin([page])

    def disturb(self):
        """Something that may happen at any time, also during a step."""
        pick, priority = self.random.choice, self.random.randrange(2)
        match self.random.randrange(9):
            case 0:
                self.add(self.prefix(), self.random.randrange(1, 30), priority=priority)
            case 1:
                self.add(self.prefix(), job=JOB, priority=priority, tenant="ab"[len(self.goals) % 2])
            case 2:
                self.reserve(self.prefix())
            case 3 if self.goals and self.random.random() < 0.3:
                self.end(pick(list(self.goals)))
            case 4 if granted := [sequence for sequence in self.reserving if sequence.reservation]:
                self.settle(pick(granted), commit=self.random.random() < 0.7)
            case 5 if self.quarantined:
                self.scheduler.remove(self.quarantined.pop())
            case 6 if self.leases:
                self.unpin(pick(list(self.leases)))
            case 7 if self.reserving and self.random.random() < 0.2:
                self.settle(pick(self.reserving), commit=False)
        self.scheduler.grant()

    def check(self, sequence, length):
        for plane in self.layout.planes:
            for token in needed(plane, length):
                page = sequence.tables[plane.name][token // plane.page_tokens]
                assert self.memory[plane.name, page][token] == sequence.prefix.hash(token + 1)

    def compute(self, sequence, end):
        """Past the prefix it writes None: the state of a rejected draft."""
        self.check(sequence, sequence.computed)
        for plane in self.layout.planes:
            table = sequence.tables[plane.name]
            assert set(step_span(plane, sequence.computed, end)) <= table.keys()
            for index in fresh_span(plane, sequence.computed, end):
                self.memory[plane.name, table[index]] = {}
            first, last = (n if plane.slides else n - n % plane.ratio for n in (sequence.computed, end))
            for token in range(first, last):
                page = table[token // plane.page_tokens]
                assert page not in self.paging.pools[plane.name].pinned
                assert self.memory[plane.name, page].get(token) is None
                accepted = token < needed(plane, len(sequence.prefix)).stop
                self.memory[plane.name, page][token] = sequence.prefix.hash(token + 1) if accepted else None

    def report(self, job):
        manifest = self.layout.manifest(job.computed)
        if not job.remaining:
            assert {name: sorted(table) for name, table in job.tables.items()} == {
                name: list(indexes) for name, indexes in manifest.items()
            }
            self.check(job, job.computed)
            self.check(job, self.layout.resume_point(job.computed))
        for plane in self.layout.planes:
            for index, page in job.tables[plane.name].items():
                final = not plane.slides and index < job.computed // plane.page_tokens
                if (final or not job.remaining) and (plane.name, page) not in self.leases[job]:
                    self.leases[job].add((plane.name, page))
                    self.paging.pools[plane.name].pin([page])
        if not job.remaining:
            self.end(job)

    def draft(self, sequence):
        count = min(self.random.randrange(7), self.goals[sequence] - len(sequence.prefix) - 1)
        if count > 0 and self.scheduler.add_drafts(sequence, count):
            accepted = self.random.randint(0, count)
            sequence.prefix.tokens.extend(self.random.choices((1, 2), k=accepted))
            self.seen.update(accepted=accepted, rejected=count - accepted)

    def step(self, disturbances=0, drafts=False):
        schedule = self.scheduler.schedule()
        for sequence in [each for each in schedule.ends if drafts and not each.job and each.remaining == 1]:
            self.draft(sequence)
        self.seen.update(refused=len(schedule.refused), cached=len(schedule.cached))
        for job in schedule.refused:
            self.leases.setdefault(job, set())
            self.unpin(job)
        for job in schedule.cached:
            self.report(job)
        for _ in range(disturbances):
            self.disturb()
        for sequence, end in schedule.ends.items():
            self.compute(sequence, end)
        self.scheduler.finish()
        for sequence in [sequence for sequence in schedule.ends if sequence in self.goals]:
            if sequence.job:
                self.report(sequence)
            elif not sequence.remaining:
                assert {name: sorted(table) for name, table in sequence.tables.items()} == {
                    name: list(indexes) for name, indexes in self.layout.manifest(sequence.computed).items()
                }
                sequence.prefix.tokens.append(self.random.choice((1, 2)))
                if len(sequence.prefix) == self.goals[sequence]:
                    self.end(sequence)
        assert all(pool.counts().total == pool.size for pool in self.paging.pools.values())
        return schedule

    def run(self):
        while self.step().ends:
            pass


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seeds", [range(26), pytest.param(range(26, 400), marks=pytest.mark.full)])
def test_every_read_is_right_all_work_ends_and_no_page_is_lost(layout, seeds):
    seen = Counter()
    for seed in seeds:
        world = World(layout, seed, chunk_tokens=(3, 8, 32)[seed % 3], max_sequences=2 + seed % 5)
        for _ in range(120):
            world.disturb()
            world.step(disturbances=1, drafts=seed // 20 % 2)
        # From here on the peers behave, and progress is demanded.
        for _ in range(2000):
            for job in [job for job in world.leases if job not in world.goals]:
                world.unpin(job)
            while world.quarantined:
                world.scheduler.remove(world.quarantined.pop())
            for sequence in [sequence for sequence in world.reserving if sequence.reservation]:
                world.settle(sequence, commit=True)
            if not world.goals and not world.reserving:
                break
            world.step()
        counts = world.paging.counts()
        assert not world.scheduler.running and not world.scheduler.waiting, seed
        assert (counts.live, counts.pinned, counts.quarantined) == (0, 0, 0), seed
        seen += world.seen + Counter(preempted=world.scheduler.preemptions)
    assert seen["cached"] and seen["preempted"] and seen["accepted"] and seen["rejected"]


def test_decoding_goes_before_prompts_and_priority_before_arrival():
    world = World(LAYOUTS[0])
    decoding = world.add(Prefix([1]), answer=9)
    world.step()
    late, urgent = world.add(Prefix([2] * 9)), world.add(Prefix([3] * 9), priority=-1)
    assert world.step().ends == {decoding: 2, urgent: 7}
    assert world.step().ends == {decoding: 3, urgent: 9, late: 5}


def test_a_short_prompt_overtakes_a_long_one_that_has_begun():
    world = World(LAYOUTS[0], chunk_tokens=4)
    long = world.add(Prefix([1] * 36), job=JOB)
    world.step()
    short = world.add(Prefix([2] * 3), job=JOB)
    assert world.step().ends == {short: 3, long: 5}


def test_a_tenant_does_not_wait_behind_the_flood_of_another():
    world = World(LAYOUTS[0])
    flood = [world.add(Prefix([n] * 8), tenant="a") for n in range(10)]
    world.step()
    other = world.add(Prefix([99] * 8), tenant="b")
    assert [next(iter(world.step().ends)) for _ in range(3)] == [flood[1], other, flood[2]]


def test_a_job_that_is_all_cached_passes_a_queue_that_is_stuck():
    world = World(LAYOUTS[0], max_sequences=1)
    world.add(Prefix([1] * 8))
    world.run()
    assert world.reserve(Prefix([2] * 30)).reservation and not world.reserve(Prefix([3] * 30)).reservation
    job = world.add(Prefix([1] * 8), job=JOB, priority=1)
    assert world.step().cached == [job]


def test_a_reservation_takes_no_place_until_its_pages_have_come():
    world = World(LAYOUTS[0], max_sequences=1)
    pulling, turn = world.reserve(Prefix([2] * 8)), world.add(Prefix([1] * 4), answer=3)
    assert list(world.step().ends) == [turn]
    world.settle(pulling, commit=True)
    assert [list(world.step().ends) for _ in range(3)] == [[turn], [turn], [pulling]]


def test_small_reservations_do_not_starve_a_large_one():
    world = World(LAYOUTS[0])
    first, large = (world.reserve(Prefix([n] * n)) for n in (30, 40))
    overtaken = 0
    while (small := world.reserve(Prefix([3] * 3))).reservation:
        world.scheduler.remove(small)
        overtaken += 1
        assert overtaken < 10
    assert overtaken and first.reservation and not large.reservation
    world.scheduler.remove(first)
    world.scheduler.grant()
    assert large.reservation


def test_a_job_never_waits_for_reservations():
    world = World(LAYOUTS[0])
    world.reserve(Prefix([1] * 33))
    assert not world.reserve(Prefix([2] * 33)).reservation
    large, small = (world.add(Prefix([n] * n), job=JOB) for n in (30, 4))
    assert world.step().ends == {small: 4}
    assert not world.step().refused, "the small job's lease will end by itself"
    world.unpin(small)
    assert world.step().refused == [large]


def test_a_window_holds_few_pages_and_the_next_turn_resumes_after_decode():
    world = World(LAYOUTS[2])
    first, most = world.add(Prefix([1] * 10), answer=33), 0
    while world.step().ends:
        most = max(most, len(first.tables["window"]))
    assert most <= 6
    following = world.add(Prefix([*first.prefix.tokens, 2, 2]))
    world.run()
    assert following.cached_tokens == 40


def test_a_likely_resume_point_outlasts_the_pages_that_slid_out_after_it():
    world = World(LAYOUTS[2])
    world.add(Prefix([1] * 10), answer=38, resume_points={8})
    world.run()
    again = world.add(Prefix([1] * 9 + [3]))
    world.run()
    assert again.cached_tokens == 8


def test_priority_does_not_pass_another_tenant():
    world = World(LAYOUTS[0])
    flood = [world.add(Prefix([n] * 8), tenant="a", priority=-(2**31)) for n in range(10)]
    other = world.add(Prefix([99] * 8), tenant="b")
    assert [next(iter(world.step().ends)) for _ in range(3)] == [flood[0], other, flood[1]]


@pytest.mark.parametrize(("tenant", "preempted"), [("a", "first"), ("b", "urgent")])
def test_priority_preempts_only_its_own_tenant(tenant, preempted):
    world = World(LAYOUTS[0])
    first = world.add(Prefix([1] * 8), answer=40, tenant="a")
    world.step()
    urgent = world.add(Prefix([2] * 8), answer=40, tenant=tenant, priority=-(2**31))
    while not world.scheduler.preemptions:
        assert world.step().ends
    assert world.scheduler.waiting == [{"first": first, "urgent": urgent}[preempted]]


def test_more_sequences_than_a_chunk_has_tokens_all_go_on():
    world = World(LAYOUTS[0], chunk_tokens=2, max_sequences=5)
    decoding = [world.add(Prefix([n]), answer=9) for n in range(2)]
    world.step()
    for n in (2, 3):
        world.settle(sequence := world.reserve(Prefix([n] * 2)), commit=True)
        decoding.append(sequence)
    prompt = world.add(Prefix([9] * 4))
    assert set(world.step().ends) == {*decoding, prompt}


@pytest.mark.parametrize("reserves", [False, True])
def test_a_prompt_that_lacks_pages_is_not_looked_up_in_every_step(reserves):
    world = World(LAYOUTS[0])
    world.add(Prefix([1] * 12))
    world.run()
    world.add(Prefix([2] * 8), answer=20)
    world.step()
    waiting = (world.reserve if reserves else world.add)(Prefix([1] * 41))
    world.step()
    looked_up, key = [], waiting.key
    waiting.key = lambda length: looked_up.append(length) or key(length)
    for _ in range(15):
        assert waiting not in world.step().ends
    assert not looked_up
    world.run()
    assert looked_up and not world.scheduler.waiting


def test_a_prompt_that_lacks_pages_goes_on_once_another_has_computed_its_prefix():
    world = World(LAYOUTS[0])
    first = world.add(Prefix([1] * 32), answer=16)
    world.step()
    second = world.add(Prefix([1] * 33))
    while second not in (ends := world.step().ends):
        assert ends
    assert first in ends and second.cached_tokens >= 24
