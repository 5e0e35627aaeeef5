"""Whatever the collator emits goes into `exact` rightly, or is refused with a fix that works."""

from collections import Counter

import numpy as np
import pytest

import anybatch as ab
from anybatch._exact._arguments import _conventions
from tests.exact.loop import assert_close, draw, exact, loss_of, pad, torch

pytestmark = pytest.mark.filterwarnings("ignore::anybatch.BatchWarning")

IMAGES = [(3, 9, 4), (3, 2, 7), (3, 5, 5)]


def tokens(*lengths, seed=0, vocabulary=100):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, vocabulary, (length,), generator=generator) for length in lengths]


def collate(samples, layouts=None, **options):
    return ab.Collate(layouts, with_sizes=True, framework="torch", **options)(samples)


def seen(*args, **kwargs):
    """A model that returns its arguments."""
    return args, kwargs


def assert_same(found, expected):
    assert type(found) is type(expected) or isinstance(found, torch.Tensor)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        for a, b in zip(found, expected, strict=True):
            assert_same(a, b)
    else:
        assert_close(found, expected)


def fixes(error, sizes):
    """The `sizes=` lines of a message, as values."""
    lines = [line.strip() for line in str(error.value).splitlines()]
    names = {"sizes": sizes, "torch": torch}
    return [eval(line.removeprefix("sizes="), names) for line in lines if line.startswith("sizes=")]


def named(**fields):
    return [dict(zip(fields, values)) for values in zip(*fields.values())]


UNEVEN = [[[4, 2, 1], [7]], [[1]], [[3], [], [5, 6]]]
COLLATED = {
    "token mask": (named(x=tokens(7, 3, 5)), {"x": ab.Pad(fill=0, mask="mask")}),
    "pixel mask": (named(x=draw(IMAGES)), {"x": ab.Pad(axes=(-1, -2), mask="mask")}),
    "whole mask": (named(x=draw(IMAGES)), {"x": ab.Pad(fill=float("nan"), mask="mask")}),
    "left tokens": (named(x=tokens(7, 3, 5)), {"x": ab.Pad(fill=0, side="left", mask="mask")}),
    "left images": (named(x=draw(IMAGES)), {"x": ab.Pad(axes=(1, 2), fill=(1, 2, 3), side="left", mask="m")}),
    "both sides": (
        named(x=tokens(7, 3), y=tokens(1, 4)),
        {"x": ab.Pad(fill=0, side="left"), "y": ab.Pad(fill=0)},
    ),
    "left, one sample": (named(x=tokens(4)), {"x": ab.Pad(fill=0, side="left")}),
    "edge": (named(x=draw(IMAGES)), {"x": ab.Pad(fill="edge", mask="mask")}),
    "left edge": (named(x=draw(IMAGES)), {"x": ab.Pad(fill="edge", side="left")}),
    "levels": (named(x=UNEVEN), {"x": ab.Pad(fill=-1, mask=("outer", "inner"))}),
    "left levels": (named(x=UNEVEN), {"x": ab.Pad(fill=-1, side="left", mask=("outer", "inner"))}),
    "bare array": (tokens(7, 3, 5), {"": ab.Pad(fill=0, side="left", mask="mask")}),
    "tuple": (list(zip(tokens(7, 3), "ab", [4, 5])), {"0": ab.Pad(fill=0, side="left", mask="mask")}),
    "tuple less its middle": (
        list(zip(tokens(7, 3), "ab", [4, 5])),
        {"0": ab.Pad(fill=0, mask="m"), "1": ab.Drop()},
    ),
    "root list": ([list(pair) for pair in zip(draw(IMAGES[:2]), [4, 5])], {}),
    "inner dict": (named(a=named(x=tokens(7, 3))), {"a.x": ab.Pad(fill=0, side="left", mask="mask")}),
    "strings": (named(x=draw(IMAGES), file=["a", "b", "b"], kind="ccc", id=[1, 2, 3]), {}),
    "kept tensors": (named(x=draw(IMAGES), boxes=draw([(2, 4), (0, 4), (3, 4)])), {"boxes": ab.Keep()}),
    "kept dicts": (named(x=draw(IMAGES), t=named(boxes=draw([(3, 4)] * 3))), {"t": ab.Keep()}),
    "kept lists": (named(x=draw(IMAGES), words=[["a"], [], ["b", "c"]]), {}),
    "columns": (
        named(t=[named(b=draw([(4,)] * n)) for n in (2, 1)]),
        {"t": ab.Fields(), "t.b": ab.Pad(mask="m")},
    ),
    "list as structure": (named(t=[draw([(1,), (4,)]), draw([(3,), (2,)])]), {"t": ab.Fields()}),
    "stacked": (named(x=draw(IMAGES), y=draw([(2, 9)] * 3)), {"y": ab.Stack()}),
}


@pytest.mark.parametrize("name", COLLATED)
def test_the_model_sees_each_sample_as_the_collator_gives_it_alone(name):
    samples, layouts = COLLATED[name]
    found = exact(lambda batch: batch).per_sample(*collate(samples, layouts))
    assert_same(found, [collate([sample], layouts)[0] for sample in samples])


def test_flags_counts_and_flattened_crops_go_in():
    crops = [named(x=tokens(2, 5)), None, named(x=tokens(3))]
    layouts = {"": ab.Flatten(), "x": ab.Pad(fill=0, axes=0, multiple_of=8, side="left")}
    batch, sizes = collate(crops, layouts, real="real", skip_none="skipped")
    found = exact(lambda x, real, skipped: x * real + skipped).per_sample(**batch, sizes=sizes)
    assert_same(found, [x[None] + 1 for x in tokens(2, 5) + tokens(3)])


def test_a_bare_array_and_its_mask_go_in_as_two_arguments():
    batch, sizes = collate(tokens(7, 3), {"": ab.Pad(fill=0, side="left", mask="mask")})
    assert_same(exact(torch.mul).per_sample(*batch, sizes), [x[None] for x in tokens(7, 3)])


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_model_need_not_take_the_mask_that_the_sizes_describe(side):
    batch, sizes = collate(named(x=tokens(7, 3)), {"x": ab.Pad(fill=0, side=side, mask="mask")})
    assert_same(
        exact(lambda x: x + 1).per_sample(x=batch["x"], sizes=sizes), [x[None] + 1 for x in tokens(7, 3)]
    )
    with pytest.raises(ab.BatchError, match="entry for 'x', but no input is there"):
        exact(seen)(y=batch["x"], sizes=sizes)


def test_left_padding_passes_gradients_and_outputs_are_padded_at_the_end():
    samples = [x.requires_grad_() for x in draw(IMAGES)]
    batch, sizes = collate(samples, {"": ab.Pad(side="left")})
    output = exact(lambda x: x.cumsum(2).cumsum(3), strict=True)(batch, sizes)
    expected, _ = collate([x.cumsum(1).cumsum(2) for x in samples])
    assert_close(output, expected)
    assert_same(
        torch.autograd.grad(loss_of(output), samples), torch.autograd.grad(loss_of(expected), samples)
    )


LEFT = {
    "tokens": (tokens(7, 3, 5), 0),
    "another id": (tokens(12, 6, 9), 101),
    "the first token": ([torch.cat([torch.tensor([100]), x]) for x in tokens(12, 6, 9)], 100),
    "one step each": (tokens(9, 8, 8, 8, 9), 0),
    "sound": (draw([(6,), (4,)]), 0),
    "images": (draw(IMAGES), (1, 2, 3)),
    "edge": (draw([(9, 2), (4, 2)]), "edge"),
    "nan": (draw([(9, 2), (4, 2)]), float("nan")),
    "bfloat16": (draw([(9, 2), (4, 2)], dtype=torch.bfloat16), 0),
    "an empty sample": (tokens(9, 0, 3), 0),
}


@pytest.mark.parametrize("name", LEFT)
def test_left_padding_under_a_bare_table_is_refused_and_the_fix_works(name):
    samples, fill = LEFT[name]
    batch, sizes = collate(samples, {"": ab.Pad(fill=fill, side="left")})
    fast = exact(lambda x: x)
    for given in (sizes[""], (sizes[""],), {"": sizes[""]}):
        with pytest.raises(ab.BatchError, match="the input is padded on the left, in batch items") as error:
            fast(batch, given)
        on_left, on_right = fixes(error, given)
        assert_same(fast.per_sample(batch, on_left), [x[None] for x in samples])
        assert fast.per_sample(batch, on_right)[1].shape[1:] == samples[1].shape


def test_right_padding_is_not_refused_whatever_it_holds():
    rng = np.random.default_rng(0)
    contents = [
        lambda shape: rng.normal(size=shape),
        lambda shape: rng.normal(size=shape).clip(0),
        lambda shape: rng.integers(0, 2, shape),
        lambda shape: rng.integers(0, 9, shape),
        lambda shape: np.arange(np.prod(shape)).reshape(shape),
        lambda shape: np.full(shape, np.nan),
        np.zeros,
        np.ones,
    ]
    fast = exact(lambda x: 0)
    for _ in range(300):
        data, garbage = rng.choice(contents, 2)
        sizes = rng.integers(1, 9, (rng.integers(1, 5), rng.integers(1, 3)))
        batch = garbage((len(sizes), *sizes.max(0) + rng.integers(2))).astype(float)
        for row, shape in zip(batch, sizes):
            row[tuple(map(slice, shape))] = data(shape)
        fast.per_sample(torch.from_numpy(batch), sizes)


def test_a_device_is_read_on_few_calls(monkeypatch):
    monkeypatch.setattr(_conventions, "device_calls", Counter())
    looks = [_conventions.is_due("one input") for _ in range(1000)]
    assert looks[0]
    assert sum(looks) < 12


MASKS = {
    "bool": lambda mask: mask,
    "integers": lambda mask: mask.long(),
    "inverted": lambda mask: ~mask,
    "added to scores": lambda mask: torch.zeros(mask.shape).masked_fill(~mask, -1e9),
    "for broadcasting": lambda mask: mask[:, None, ..., None].float(),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(
    ("samples", "layout"),
    [
        (tokens(7, 3, 5), ab.Pad(fill=0, mask="mask")),
        (tokens(7, 3, 5), ab.Pad(fill=0, side="left", mask="mask")),
        (draw(IMAGES), ab.Pad(axes=(1, 2), mask="mask")),
    ],
    ids=["tokens", "left", "images"],
)
def test_a_mask_without_sizes_is_refused_and_the_fix_works(name, samples, layout):
    (x, mask), sizes = collate(samples, {"": layout})
    sizes = {key: table.tolist() for key, table in sizes.items() if not key.startswith("1")}
    with pytest.raises(
        ab.BatchError, match="argument 'mask' is the mask of the padding of the input"
    ) as error:
        exact(seen)(x, mask=MASKS[name](mask), sizes=sizes)
    (fix,) = fixes(error, sizes)
    alone = [collate([sample], {"": layout})[0] for sample in samples]
    found = exact(seen).per_sample(x, mask=MASKS[name](mask), sizes=fix)
    assert_same(found, [seen(own, mask=MASKS[name](real)) for own, real in alone])


def test_a_left_mask_gives_away_left_padding_that_the_values_do_not():
    (x, mask), sizes = collate(tokens(3, 2), {"": ab.Pad(fill=7, side="left", mask="mask")})
    with pytest.raises(ab.BatchError, match="is the mask") as error:
        exact(torch.mul)(x, mask, (sizes[""], None))
    (fix,) = fixes(error, (sizes[""], None))
    assert_same(exact(torch.mul).per_sample(x, mask, fix), [x[None] for x in tokens(3, 2)])


def test_flags_that_are_not_the_mask_need_no_sizes():
    x, sizes = pad(draw([(4,), (2,)]))
    flags = torch.tensor([[1, 1, 1, 1], [1, 0, 1, 0]])
    assert exact(lambda x, flags: flags.sum())(x, flags, (sizes, None)).tolist() == [4, 2]


@pytest.mark.parametrize(
    "layout",
    [
        ab.Pack(offsets="offsets"),
        ab.Pack(length=3),
        ab.Pack(length=16, segments="segments"),
        ab.Pack(length=4, rows=1),
        ab.Pack(length=4, rows=3),
    ],
    ids=repr,
)
def test_a_packed_field_is_refused(layout):
    batch, sizes = collate(named(x=draw([(2,), (0,), (1,)])), {"x": layout})
    with pytest.raises(ab.BatchError, match=r"'x' is packed(.|\n)*Pad\(fill=0\)"):
        exact(seen)(batch, sizes)


def test_other_batches_that_cannot_go_in_are_refused():
    graphs = named(nodes=draw([(3, 2), (2, 2)]), edges=[torch.tensor([[0], [1]])] * 2)
    triples = list(zip("ab", draw([(3,), (2,)]), draw([(3,), (3,)])))
    for message, arguments in {
        "is packed": collate(graphs, {"nodes": ab.Pack(), "edges": ab.Pack(axis=1, shift_by="nodes")}),
        "nested or sparse": collate(draw([(3, 2), (2, 2)]), {"": ab.Nested()}),
        "Drop.. took out one before it": collate(triples, {"0": ab.Drop(), "2": ab.Stack()}),
        'framework="torch"': ab.Collate(with_sizes=True)(named(x=[np.ones(2), np.ones(3)])),
        "do not fit the input": (torch.ones(2, 3), {"": [3, 2], "left_padding": [1, 1]}),
        "must be True, False": (torch.ones(2, 3), {"": [3, 2], "left_padding": "yes"}),
        "has 3 in a batch of 2": (torch.ones(2, 3), [1, 2, 3], ([3, 2], "each")),
        'must be "each"': (torch.ones(2, 3), [1, 2], ([3, 2], "all")),
    }.items():
        with pytest.raises(ab.BatchError, match=message):
            exact(seen)(*arguments)


def test_a_filler_row_that_the_model_rejects_is_named_as_one():
    batch, sizes = pad(draw([(3, 4, 4), (0, 0, 0)]))
    with pytest.raises(RuntimeError, match=r"batch item 1.*filler row"):
        exact(torch.nn.Conv2d(3, 1, 1))(batch, sizes)


@pytest.mark.parametrize("counts", [(2, 0, 4), (3, 3, 3)])
def test_labels_as_one_dict_a_sample_run_batched_with_gradients(counts):
    def model(x, labels):
        (own,) = labels
        return x.sum() * own["boxes"].square().sum() + own["id"] * own["gain"]

    samples, boxes = draw(IMAGES), [x.requires_grad_() for x in draw([(n, 4) for n in counts])]
    labels = named(boxes=boxes, id=torch.arange(3), gain=[2.0] * 3)
    batch, sizes = pad(samples)
    found = exact(model, strict=True)(batch, labels=labels, sizes=sizes)
    expected = torch.stack([model(x[None], [own]) for x, own in zip(samples, labels)])
    assert_close(found, expected)
    assert_same(torch.autograd.grad(loss_of(found), boxes), torch.autograd.grad(loss_of(expected), boxes))


@pytest.mark.parametrize(
    "entries",
    [
        draw([(2, 4), (3, 4), (1, 5)]),
        [(x, "tag") for x in draw([(2,), (3,), (1,)])],
        draw([(2,), (3, 1), (1,)]),
        [torch.ones(2), torch.ones(2).long(), None],
        [{"a": torch.ones(3)}, {"b": torch.ones(3)}, None],
        named(gain=[1, 1.0, True]),
    ],
    ids=["tensors", "tuples", "ranks", "dtypes", "keys", "equal numbers"],
)
def test_a_list_that_must_be_per_sample_arrives_as_a_list_of_one(entries):
    batch, sizes = pad(draw(IMAGES))
    found = exact(lambda x, own: [own[0]] * len(own)).per_sample(batch, entries, (sizes, None))
    assert_same(found, [[entry] for entry in entries])


@pytest.mark.parametrize(
    "entries", [[1.0, 2.0, 3.0], ["a", "b", "c"], [2, 2, 2], draw([(3, 2)] * 3), draw([()] * 3)], ids=repr
)
@pytest.mark.parametrize("how", ["position", "keyword", "keywords", "options"])
def test_an_ambiguous_list_is_refused_and_both_fixes_work(entries, how):
    x, table = pad(draw(IMAGES))
    fast = exact(lambda x, own: list(own["own"] if how == "options" else own))
    args, kwargs, sizes = {
        "position": ((x, entries), {}, (table, None)),
        "keyword": ((x,), {"own": entries}, table),
        "keywords": ((), {"x": x, "own": entries}, {"x": table}),
        "options": ((x, {"own": entries}), {}, (table,)),
    }[how]
    with pytest.raises(ab.BatchError, match="Cannot tell whether the 3 entries of the list") as error:
        fast(*args, **kwargs, sizes=sizes)
    each, shared = fixes(error, sizes)
    assert_same(fast.per_sample(*args, **kwargs, sizes=each), [[entry] for entry in entries])
    rows = [[entry[row : row + 1] if np.ndim(entry) else entry for entry in entries] for row in range(3)]
    assert_same(fast.per_sample(*args, **kwargs, sizes=shared), rows)


def test_a_batch_of_one_needs_no_word_on_its_lists():
    samples = named(x=draw(IMAGES[:1]), boxes=draw([(1, 4)]))
    batch, sizes = collate(samples, {"boxes": ab.Keep()})
    assert_same(exact(seen).per_sample(batch, ["a"], sizes={"0.x": sizes["x"]}), [seen(batch, ["a"])])


def test_a_word_on_one_list_of_options_says_nothing_of_another():
    x, table = pad(draw(IMAGES))
    with pytest.raises(ab.BatchError, match=r"list argument '1\.scales'"):
        exact(seen)(x, {"gains": [1, 2, 3], "scales": [1, 2, 4]}, (table, {"gains": "each"}))


def test_a_square_list_of_columns_is_not_taken_for_samples():
    samples, layouts = named(x=draw(IMAGES[:2]), pair=[[1.0, 2.0], [3.0, 4.0]]), {"pair": ab.Fields()}
    batch, sizes = collate(samples, layouts)
    with pytest.raises(ab.BatchError, match="list 'pair'") as error:
        exact(seen)(batch, sizes)
    found = exact(lambda batch: batch).per_sample(batch, fixes(error, sizes)[1])
    assert_same(found, [collate([sample], layouts)[0] for sample in samples])


def test_kept_images_alone_go_in_once_they_are_said_to_be_samples():
    images, sizes = collate(draw(IMAGES), {"": ab.Keep()})
    fast = exact(lambda images: images[0].mean((1, 2)).sum(), strict=True)
    with pytest.raises(ab.BatchError, match="Cannot tell") as error:
        fast(images, sizes)
    assert_close(fast(images, fixes(error, sizes)[0]), torch.stack([x.mean((1, 2)).sum() for x in images]))
    assert_close(fast(images, "each"), torch.stack([x.mean((1, 2)).sum() for x in images]))


@pytest.mark.parametrize(
    "shared", [(1, 2, 3), [1, 2], torch.Size([1, 2, 3]), torch.tensor(2.0), []], ids=repr
)
def test_tuples_other_lists_and_scalars_go_to_every_sample(shared):
    batch, sizes = pad(draw(IMAGES))
    found = exact(
        lambda x, shared: x.sum() * 0 + sum(shared.reshape(1) if torch.is_tensor(shared) else shared)
    )
    assert found(batch, shared, (sizes, None)).tolist() == [torch.as_tensor(shared).sum().item()] * 3


def test_a_model_that_edits_its_arguments_leaves_the_callers_alone():
    def model(batch):
        batch["x"].add_(1)
        batch["labels"][0]["boxes"].mul_(2)
        batch["labels"][0].pop("name")
        return batch.pop("x").sum() + batch["labels"].pop()["boxes"].sum()

    def make():
        return {"x": pad(draw(IMAGES), 0)[0], "labels": named(boxes=draw([(2, 4)] * 3), name="abc")}

    batch = make()
    exact(model)(batch, {"x": IMAGES})
    assert_same(batch, make())


@pytest.mark.parametrize("said", [{}, {"ids.left_padding": True}])
def test_a_mask_with_sizes_that_shows_left_padding_is_refused_with_every_flag(said):
    ids = torch.tensor([[4, 5, 6, 7], [9, 1, 2, 3], [9, 9, 9, 8]])
    mask, lengths = (ids != 9).long(), [4, 3, 1]
    fast, sizes = exact(lambda ids, mask: (ids * mask).sum(1)), {"ids": lengths, "mask": lengths, **said}
    with pytest.raises(ab.BatchError, match="padded on the left") as error:
        fast(ids=ids, mask=mask, sizes=sizes)
    fix = str(error.value).splitlines()[1].strip().removeprefix("sizes=")
    assert fast(ids=ids, mask=mask, sizes=eval(fix)).tolist() == [22, 6, 8]
