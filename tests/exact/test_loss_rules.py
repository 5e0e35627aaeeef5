"""A loss that the model computes is each sample's own, with the gradients of a loop."""

import pytest

from tests.exact.loop import assert_close, assert_exact, draw, exact, pad, torch

F = torch.nn.functional
LENGTHS = (7, 3, 5)
REDUCTIONS = ("none", "mean", "sum")
WEIGHT = torch.tensor([0.5, 2.0, 1.0, 0.25])


def labels(shapes, classes=4, ignored=-100):
    generator = torch.Generator().manual_seed(1)
    found = [torch.randint(classes, shape, generator=generator) for shape in shapes]
    for sample in found:
        if ignored is not None and sample.numel() > 1:
            sample.view(-1)[1] = ignored
    return found


def reductions_of(loss, **options):
    return lambda x, y: [loss(x, y, reduction=reduction, **options) for reduction in REDUCTIONS]


CLASS_LOSSES = {
    "cross entropy": (F.cross_entropy, {}),
    "weighted": (F.cross_entropy, {"weight": WEIGHT}),
    "smoothed": (F.cross_entropy, {"label_smoothing": 0.2}),
    "weighted and smoothed": (F.cross_entropy, {"weight": WEIGHT, "label_smoothing": 0.2}),
    "nll": (F.nll_loss, {}),
    "weighted nll": (F.nll_loss, {"weight": WEIGHT}),
}


@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_class_losses_of_every_rank_are_each_samples_own(name):
    loss, options = CLASS_LOSSES[name]
    losses = reductions_of(loss, **options)
    rows = draw([(n, 4) for n in LENGTHS])
    assert_exact(lambda x, y: losses(x[0], y[0]), rows, labels([(n,) for n in LENGTHS]), extra=1)
    assert_exact(lambda x, y: losses(x[0].mean(0), y[0]), rows, labels([()] * 3))
    images = draw([(4, n, 9 - n) for n in LENGTHS])
    masks = labels([(n, 9 - n) for n in LENGTHS], ignored=255)
    assert_exact(reductions_of(loss, ignore_index=255, **options), images, masks)


@pytest.mark.parametrize("name", [name for name in CLASS_LOSSES if "nll" not in name])
def test_cross_entropy_takes_probabilities_as_targets(name):
    loss, options = CLASS_LOSSES[name]
    shapes = [(4, n) for n in LENGTHS]
    targets = [x.softmax(0) for x in draw(shapes, seed=1)]
    assert_exact(reductions_of(loss, **options), draw(shapes), targets)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_classes_may_be_the_positions_of_a_sequence(smoothing):
    def answer(logits, position):
        length = logits.shape[1]
        return F.cross_entropy(
            logits, position.clamp(0, length), ignore_index=length, label_smoothing=smoothing
        )

    assert_exact(answer, draw([(n,) for n in LENGTHS]), [*torch.tensor([6, 4, 0])])


def test_class_weights_may_be_each_samples_own():
    def balanced(x, y):
        return F.cross_entropy(x, y, weight=x.detach()[0].abs().mean(1))

    assert_exact(balanced, draw([(4, n) for n in LENGTHS]), labels([(n,) for n in LENGTHS]))


@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_a_sample_without_labels_gets_nan_and_spoils_no_gradient(name):
    loss, options = CLASS_LOSSES[name]
    torch.manual_seed(0)
    head = torch.nn.Linear(4, 4)
    rows, targets = draw([(n, 4) for n in LENGTHS]), labels([(n,) for n in LENGTHS])
    targets[1][:] = -100

    def model(x, y):
        return loss(head(x[0]), y[0], **options)

    batches, sizes = zip(pad(rows), pad(targets))
    found = exact(model, strict=True)(*batches, sizes)
    expected = [model(x[None], y[None]) for x, y in zip(rows, targets)]
    assert found.isnan().tolist() == [False, True, False]
    (gradient,) = torch.autograd.grad(found[0] + found[2], head.weight)
    assert_close(gradient, *torch.autograd.grad(expected[0] + expected[2], head.weight))


def test_a_class_that_only_a_batch_mate_has_raises():
    logits, sizes = pad(draw([(n,) for n in LENGTHS]))
    with pytest.raises(Exception, match="out of bounds"):
        exact(F.nll_loss)(logits, torch.tensor([0, 4, 0]), (sizes, None)).tolist()


POINTWISE_LOSSES = {
    "mse": (F.mse_loss, {}),
    "l1": (F.l1_loss, {}),
    "smooth l1": (F.smooth_l1_loss, {"beta": 0.2}),
    "huber": (F.huber_loss, {"delta": 0.2}),
    "bce": (F.binary_cross_entropy, {}),
    "weighted bce": (F.binary_cross_entropy, {"weight": WEIGHT}),
    "logits": (F.binary_cross_entropy_with_logits, {"weight": WEIGHT, "pos_weight": WEIGHT.flip(0)}),
}


@pytest.mark.parametrize("name", POINTWISE_LOSSES)
def test_pointwise_losses_are_each_samples_own(name):
    loss, options = POINTWISE_LOSSES[name]
    shapes = [(n, 9 - n, 4) for n in LENGTHS]
    fields = [[x.sigmoid() for x in draw(shapes, seed)] for seed in (0, 1)]
    assert_exact(reductions_of(loss, **options), *fields, extra=1)


def test_element_weights_may_be_ragged():
    def loss(x, y):
        return F.binary_cross_entropy_with_logits(x, y.sigmoid(), weight=(y > 0) + 0.5)

    shapes = [(n, 4) for n in LENGTHS]
    assert_exact(loss, draw(shapes), draw(shapes, seed=1))


@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div_divides_by_each_samples_own_rows(log_target):
    def loss(x, y):
        target = y[0].log_softmax(-1) if log_target else y[0].softmax(-1)
        reductions = ("none", "sum", "batchmean")
        return [
            F.kl_div(x[0].log_softmax(-1), target, reduction=r, log_target=log_target) for r in reductions
        ]

    shapes = [(n, 9 - n) for n in LENGTHS]
    assert_exact(loss, draw(shapes), draw(shapes, seed=1))


def test_losses_under_autocast_have_the_type_that_they_have_alone():
    def loss(x, y):
        x = x.bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            smoothed = F.cross_entropy(x, y, WEIGHT, label_smoothing=0.1)
            return F.cross_entropy(x, y), smoothed, F.mse_loss(x, x.flip(1))

    fields = draw([(4, n) for n in LENGTHS]), labels([(n,) for n in LENGTHS])
    assert_exact(loss, *fields, tolerance=2e-2)


CTC_TARGETS = {
    "rows": lambda x, y: (x.transpose(0, 1), y, [x.shape[1]], [y.shape[1]]),
    "one sequence": lambda x, y: (x[0], y[0], torch.tensor(x.shape[1] - 1), torch.tensor(y.shape[1])),
    "concatenated": lambda x, y: (
        torch.cat([x, -x]).transpose(0, 1),
        torch.cat([y[0], y[0, :1]]),
        (x.shape[1], x.shape[1] - 2),
        (y.shape[1], 1),
    ),
    "masked": lambda x, y: (
        x.transpose(0, 1),
        y.masked_select(y > 0),
        x.isfinite().all(-1).sum(-1),
        (y > 0).sum(-1),
    ),
}


@pytest.mark.parametrize("name", CTC_TARGETS)
def test_ctc_loss_aligns_each_sample_with_its_own_labels(name):
    def loss(x, y):
        scores, *rest = CTC_TARGETS[name](x, y)
        return [F.ctc_loss(scores.log_softmax(-1), *rest, reduction=reduction) for reduction in REDUCTIONS]

    targets = [torch.tensor(y) for y in ([1, 2], [3, 3, 1], [2])]
    assert_exact(loss, draw([(n + 3, 4) for n in LENGTHS]), targets, extra=1)


def test_labels_that_cannot_be_aligned_spoil_no_other_gradient():
    torch.manual_seed(0)
    head = torch.nn.Linear(4, 4)

    def model(x, y):
        return F.ctc_loss(head(x).log_softmax(-1).transpose(0, 1), y, [x.shape[1]], [y.shape[1]])

    rows, targets = draw([(6, 4), (2, 4)]), [torch.tensor([1, 2]), torch.tensor([1, 2, 3])]
    batches, sizes = zip(pad(rows), pad(targets))
    found = exact(model, strict=True)(*batches, sizes)
    assert found[1].isinf()
    expected = torch.autograd.grad(model(rows[0][None], targets[0][None]), head.weight)
    assert_close(*torch.autograd.grad(found[0], head.weight), *expected)


def test_nll_loss_takes_scores_that_a_rule_has_left_in_another_layout():
    def loss(x):
        picked = x.index_select(2, (x.flatten()[:5] > 0).long())
        return F.nll_loss(picked, picked.argmax(1))

    assert_exact(loss, draw([(2, 3, 2), (2, 2, 4)]))
