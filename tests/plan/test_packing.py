"""Packed rows through real attention: each sample gets what it would get alone."""

import pytest

import anybatch as ab
from tests.support import need

torch = need("torch")
from anybatch.torch import DataLoader  # noqa: E402

cross_entropy = torch.nn.functional.cross_entropy
WORDS, ROW = 50, 32


class LanguageModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(WORDS, 16), torch.nn.Embedding(ROW, 16)
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True) for _ in range(2)
        )
        self.out = torch.nn.Linear(16, WORDS)

    def forward(self, ids, positions, segments):
        allowed = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.words(ids) + self.places(positions)
        for layer in self.layers:
            hidden = layer(hidden, ~allowed.repeat_interleave(2, dim=0))
        return self.out(hidden)

    def alone(self, ids):
        return self(ids[None], torch.arange(len(ids))[None], torch.zeros_like(ids)[None])[0]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return LanguageModel().double()


@pytest.fixture
def samples():
    draw = torch.Generator().manual_seed(0)
    return [
        {"ids": torch.randint(WORDS, (2 + at * 7 % 19,), generator=draw), "index": at} for at in range(30)
    ]


@pytest.fixture
def batches(samples):
    layouts = {"ids": ab.Pack(fill=0, positions="positions", segments="segments")}
    return list(DataLoader(samples, batch_size=3, pack=ROW, layouts=layouts, shuffle=True))


def test_each_packed_sample_has_the_output_that_it_has_alone(model, samples, batches):
    assert sorted(index for batch in batches for index in batch["index"].tolist()) == list(range(30))
    for batch in batches:
        logits = model(batch["ids"], batch["positions"], batch["segments"])
        for at, index in enumerate(batch["index"].tolist()):
            torch.testing.assert_close(logits[batch["segments"] == at], model.alone(samples[index]["ids"]))


def test_a_neighbour_changes_nothing_with_segments_and_does_without(model, batches):
    ids, positions, segments = (batches[0][key] for key in ("ids", "positions", "segments"))
    assert (segments[0] == 1).any()
    own, changed = segments == 1, torch.where(segments == 1, ids, (ids + 1) % WORDS)
    assert torch.equal(model(ids, positions, segments)[own], model(changed, positions, segments)[own])
    one_text = torch.zeros_like(segments)
    assert not torch.allclose(model(ids, positions, one_text)[own], model(changed, positions, one_text)[own])


def test_ignoring_targets_across_a_boundary_gives_the_gradient_of_the_samples_alone(model, samples, batches):
    def gradient(loss):
        return torch.cat([part.ravel() for part in torch.autograd.grad(loss, model.parameters())])

    def packed(batch, *, ignore):
        # Position 0 starts a sample, or is padding: nothing before it in the row should predict it.
        targets = batch["ids"].masked_fill((batch["positions"] == 0) & ignore, -100)
        logits = model(batch["ids"], batch["positions"], batch["segments"])
        return cross_entropy(logits[:, :-1].mT, targets[:, 1:], reduction="sum")

    expected = gradient(
        sum(cross_entropy(model.alone(s["ids"])[:-1], s["ids"][1:], reduction="sum") for s in samples)
    )
    torch.testing.assert_close(gradient(sum(packed(batch, ignore=True) for batch in batches)), expected)
    assert not torch.allclose(gradient(sum(packed(batch, ignore=False) for batch in batches)), expected)
