"""What holds for every table and every combination of options."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, islice
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anybatch as ab


@dataclass
class Case:
    """A table and options, with the cost of a batch worked out again in plain Python."""

    sizes: dict
    options: dict
    world_size: int

    def __len__(self):
        return len(self.sizes["a"])

    def ranks(self, **changes):
        options = self.options | changes
        size = self.world_size
        return [ab.BatchSampler(self.sizes, rank=rank, world_size=size, **options) for rank in range(size)]

    def shape(self, batch):
        step = self.options.get("multiple_of", 1)
        tops = {name: table[batch].max(axis=0).tolist() for name, table in self.sizes.items()}
        return {name: tuple(-(-top // step) * step for top in shape) for name, shape in tops.items()}

    def cost(self, batch):
        return self.options.get("cost", elements)(len(batch), self.shape(batch))


def elements(count, size):
    return count * sum(prod(shape) for shape in size.values())


def attention(count, size):
    return count * size["a"][0] ** 2


def with_overhead(count, size):
    return 7 + count**2 * (1 + max(size["a"]))


@st.composite
def cases(draw, *, budget=None, static=False):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.sampled_from([1, 2, 3, 7, 21, 64, 150]))
    longest = draw(st.sampled_from([2, 9, 500, 100_000]))
    ranks = draw(st.sampled_from([(1,), (2,), (3,), (1, 1), (2, 1)]))
    skew = draw(st.sampled_from([1, 4]))
    sizes = {name: (rng.random((count, n)) ** skew * longest).astype(int) for name, n in zip("ab", ranks)}
    case = Case(sizes, {"seed": draw(st.integers(0, 9))}, draw(st.sampled_from([1, 2, 3, 8])))
    options = case.options
    options["shuffle"] = draw(st.sampled_from([True, True, False]))
    options["multiple_of"] = draw(st.sampled_from([1, 1, 8]))
    options["mixing"] = draw(st.sampled_from([None, None, 0, 1, 5 if options["shuffle"] else 1]))
    options["worst_first"] = draw(st.sampled_from([False, False, True]))
    if draw(st.sampled_from([False, False, True])):
        options["groups"] = rng.integers(0, 3, count)
    if static or draw(st.sampled_from([False, False, False, True])):
        options["max_shapes"] = draw(st.sampled_from([1, 2, 5]))
    budget = draw(st.booleans()) if budget is None else budget
    if not budget or draw(st.booleans()):
        options["batch_size"] = draw(st.sampled_from([1, 2, 5, 16]))
    if budget:
        if cost := draw(st.sampled_from([None, None, attention, with_overhead])):
            options["cost"] = cost
        groups = [list(range(count))] if "max_shapes" in options else [[index] for index in range(count)]
        shapes = [case.shape(group) for group in groups]
        largest = max((cost or elements)(1, shape) for shape in shapes)
        options["budget"] = min(max(largest, 1) * draw(st.sampled_from([1, 2, 7])), 2**53)
    return case


def epoch_of(samplers, epoch):
    for sampler in samplers:
        sampler.set_epoch(epoch)
    return [list(sampler) for sampler in samplers]


def real(batches):
    return [index for batch in batches for index in batch if not isinstance(index, ab.Filler)]


@given(cases())
def test_every_sample_comes_once_and_ranks_take_the_same_steps_in_every_epoch(case):
    samplers = case.ranks()
    steps = len(samplers[0])
    for epoch in (0, 1, 40):
        shares = epoch_of(samplers, epoch)
        assert {len(share) for share in shares} == {len(sampler) for sampler in samplers} == {steps}
        batches = [batch for share in shares for batch in share]
        assert sorted(real(batches)) == list(range(len(case)))
        assert all(1 <= len(batch) <= case.options.get("batch_size", len(case)) for batch in batches)


@given(cases())
def test_a_filler_comes_only_when_no_batch_is_left_to_split(case):
    groups = case.options.get("groups", np.zeros(len(case), int))
    batches = [batch for share in epoch_of(case.ranks(), 1) for batch in share]
    for group in {groups[batch[0]] for batch in batches if isinstance(batch[0], ab.Filler)}:
        assert {len(batch) for batch in batches if groups[batch[0]] == group} == {1}


@given(cases(budget=True))
def test_no_batch_is_over_the_budget(case):
    for epoch in (0, 3):
        for share in epoch_of(case.ranks(), epoch):
            assert max(map(case.cost, share)) <= case.options["budget"]


@given(cases(static=True))
def test_every_batch_fits_one_of_the_static_shapes_and_those_fit_the_budget(case):
    samplers = case.ranks()
    shapes = samplers[0].shapes
    entries = [
        (rows, {name: shapes[name][at] for name in shapes}) for at, rows in enumerate(shapes["a"].rows)
    ]
    assert len(entries) <= case.options["max_shapes"]
    cost = case.options.get("cost", elements)
    assert all(cost(rows, shape) <= case.options.get("budget", np.inf) for rows, shape in entries)
    assert not any(np.any(np.array(shapes[name]) % case.options["multiple_of"]) for name in shapes)
    for batch in (batch for share in epoch_of(samplers, 2) for batch in share):
        needed = case.shape(batch)
        assert any(
            len(batch) <= rows and all(np.all(np.greater_equal(shape[name], needed[name])) for name in shape)
            for rows, shape in entries
        )


@given(cases())
def test_a_plan_depends_on_the_seed_and_the_epoch_and_on_nothing_that_came_before(case):
    used, fresh = case.ranks(), case.ranks()
    first = epoch_of(used, 0)
    epoch_of(used, 1)
    used[0].stats()
    np.random.seed(len(case))
    assert epoch_of(used, 2) == epoch_of(fresh, 2)
    assert epoch_of(used, 0) == epoch_of(fresh, 0) == first


@given(cases())
def test_a_step_holds_one_group_on_all_ranks(case):
    groups = np.arange(len(case)) % 3
    for step in zip(*epoch_of(case.ranks(groups=groups), 1)):
        assert len({groups[index] for batch in step for index in batch}) == 1


@settings(max_examples=30)
@given(cases())
def test_resuming_is_exact_at_every_position_and_from_another_ranks_state(case):
    saver, resumed = case.ranks()[0], case.ranks()[-1]
    (whole,), (following,) = epoch_of([resumed], 2), epoch_of([resumed], 3)
    saver.set_epoch(2)
    states = [saver.state_dict()] + [saver.state_dict() for _ in saver]
    for position, state in enumerate(states):
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert list(resumed) == whole[position:]
    assert epoch_of([resumed], 3) == [following]


@given(cases(), st.data())
def test_the_consumed_count_undoes_reading_ahead_even_after_a_resume(case, data):
    sampler = case.ranks()[0]
    rest = list(sampler)
    for _ in range(2):
        consumed = data.draw(st.integers(0, len(rest)))
        list(islice(sampler, consumed + 4))
        state, sampler, rest = sampler.state_dict(consumed=consumed), case.ranks()[0], rest[consumed:]
        sampler.load_state_dict(state)
    assert list(sampler) == rest


@given(cases())
def test_results_go_back_to_dataset_order(case):
    samplers = case.ranks()
    results = [[-int(index) for batch in share for index in batch] for share in epoch_of(samplers, 1)]
    assert samplers[0].restore_order(*results) == [-index for index in range(len(case))]


@given(cases())
def test_stats_agree_with_counting_by_hand(case):
    samplers = case.ranks(max_shapes=None)
    following, shares = epoch_of(samplers, 1), epoch_of(samplers, 0)
    stats = samplers[0].stats()
    batches = [batch for share in shares for batch in share if real([batch])]
    data = sum(int(table.prod(axis=1).sum()) for table in case.sizes.values())
    padded = sum(elements(len(batch), case.shape(batch)) for batch in batches)
    assert stats.padding == pytest.approx(1 - data / padded if padded else 0, abs=1e-9)
    assert stats.distinct_shapes == len({(len(batch), *case.shape(batch).values()) for batch in batches})
    assert (stats.min_batch_size, stats.max_batch_size) == (min(map(len, batches)), max(map(len, batches)))
    assert stats.fillers == sum(map(len, shares)) - len(batches)
    pairs, later = (
        {pair for share in plan for batch in share for pair in combinations(sorted(batch), 2)}
        for plan in (shares, following)
    )
    assert stats.repeat_mates == pytest.approx(len(pairs & later) / max(len(pairs), 1))


@given(cases())
def test_with_worst_first_no_later_batch_costs_more_than_the_first_step(case):
    samplers = case.ranks(worst_first=True, max_shapes=None)
    opening = max(case.cost(share[0]) for share in epoch_of(samplers, 0))
    for epoch in range(4):
        assert max(case.cost(batch) for share in epoch_of(samplers, epoch) for batch in share) <= opening


@given(cases(), st.integers(0, 99))
def test_weights_keep_the_length_and_draw_each_sample_about_as_often_as_is_due(case, seed):
    weights = np.random.default_rng(seed).integers(0, 4, len(case)) + (np.arange(len(case)) == 0)
    samplers = case.ranks(weights=weights, shuffle=True, groups=None)
    for epoch in range(3):
        shares = epoch_of(samplers, epoch)
        assert {len(share) for share in shares} == {len(samplers[0])}
        drawn = Counter(real(batch for share in shares for batch in share))
        due = weights / weights.sum() * len(case)
        assert all(abs(drawn[index] - due[index]) < 1 + 1e-9 for index in range(len(case)))
        assert drawn.total() == len(case)


@given(cases(budget=False))
def test_drop_last_leaves_only_full_batches_or_says_that_there_are_none(case):
    samplers = case.ranks(drop_last=True)
    if len(samplers[0]) == 0:
        with pytest.raises(ab.BatchError, match="drop_last leaves nothing"):
            list(samplers[0])
        return
    shares = epoch_of(samplers, 1)
    batches = [batch for share in shares for batch in share]
    assert {len(share) for share in shares} == {len(samplers[0])}
    assert {len(batch) for batch in batches} == {case.options["batch_size"]}
    assert len(set(real(batches))) == len(real(batches)) == len(case) - samplers[0].stats().skipped


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12)), min_size=1, max_size=200),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 2, 5]),
    st.booleans(),
)
def test_packed_batches_hold_every_sample_once_and_collate_into_their_rows(lengths, rows, ranks, shuffle):
    capacity = {"a": 40, "b": 16}
    sizes = dict(zip(capacity, zip(*lengths)))
    samples = [{"a": np.full(a, at), "b": np.full(b, at)} for at, (a, b) in enumerate(lengths)]
    collate = ab.Collate({name: ab.Pack(length=n, rows=rows, fill=-1) for name, n in capacity.items()})
    case = Case(sizes, {"pack": capacity, "batch_size": rows, "shuffle": shuffle}, ranks)
    samplers = case.ranks()
    for epoch in (0, 1):
        shares = epoch_of(samplers, epoch)
        assert {len(share) for share in shares} == {len(samplers[0])}
        batches = [batch for share in shares for batch in share]
        assert sorted(real(batches)) == list(range(len(lengths)))
        for batch in batches:
            for name, values in collate([samples[index] for index in batch]).items():
                assert values.shape == (rows, capacity[name])
                assert values[values >= 0].tolist() == [i for i in batch for _ in range(sizes[name][i])]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=14), st.integers(1, 4))
def test_static_shapes_of_one_axis_are_the_best_there_are(lengths, most):
    def padded(steps):
        return sum(min(step for step in steps if step >= length) for length in lengths)

    *lower, top = sorted(set(lengths))
    best = min(padded([*steps, top]) for steps in combinations(lower, min(most - 1, len(lower))))
    chosen = ab.BatchSampler(lengths, batch_size=2, max_shapes=most).shapes
    assert padded([length for (length,) in chosen]) == best


@given(st.lists(st.integers(0, 30), max_size=300), st.sampled_from([4, 16, 50]), st.booleans(), st.booleans())
def test_a_stream_loses_nothing_holds_little_and_keeps_no_sample_waiting(lengths, room, shuffle, by_budget):
    read = []
    stream = (read.append(index) or index for index in range(len(lengths)))
    limit = {"budget": 90} if by_budget else {"batch_size": 4}
    sent = []
    for batch in ab.bucket(stream, key=lengths.__getitem__, buffer_size=room, shuffle=shuffle, **limit):
        assert len(read) - len(sent) <= room
        assert len(read) - 1 - min(batch) <= 3 * room
        assert len(batch) * max(lengths[index] for index in batch) <= 90 if by_budget else len(batch) <= 4
        sent += batch
    assert sorted(sent) == list(range(len(lengths)))
