"""The manual's recipes for packed sequences, read from its pages and run on real decoders."""

import doctest
import re

import pytest
import torch
from torch.testing import assert_close

import anybatch as ab
from anybatch.torch import DataLoader
from tests.predict.language_models import decoder, tokens, transformers
from tests.support import ROOT

every_model = pytest.mark.parametrize("name", ["gpt2", "llama"])
every_attention = pytest.mark.parametrize("attention", ["eager", "sdpa"])


def run_section(page, heading, **given):
    """The names that the examples under a heading define."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for language, source in re.findall(r"^```(python|pycon)\n(.*?)^```", section, re.MULTILINE | re.DOTALL):
        exec(source if language == "python" else doctest.script_from_examples(source), given)
    return given


@pytest.fixture(scope="module")
def packing():
    return run_section("planning.md", "Packing", ab=ab, torch=torch, DataLoader=DataLoader, lengths=[60] * 16)


@pytest.fixture(scope="module")
def flatten():
    return run_section("migrating.md", "Hugging Face")["flatten"]


def alone(model, sequences):
    """All logits end to end, and the samples' own losses weighted by the tokens that each predicts."""
    outputs = [model(ids[None], labels=ids[None]) for ids in sequences]
    counts = torch.tensor([len(ids) - 1 for ids in sequences])
    losses = torch.stack([output.loss for output in outputs])
    return torch.cat([output.logits[0] for output in outputs]), (losses * counts).sum() / counts.sum()


@every_model
@every_attention
def test_packed_rows_give_each_sample_its_own_logits_and_loss(packing, name, attention):
    model, sequences = decoder(name, attention), tokens(5, 3, 9, 2, 7, 4)
    samples = [{"ids": ids} for ids in sequences]
    # As many rows as heads, so that a mask without a head axis would broadcast.
    (batch,) = DataLoader(samples, batch_size=2, pack=16, layouts=packing["layouts"])
    real = batch["segments"] >= 0
    assert not real.all()
    _, lengths = batch["segments"][real].unique_consecutive(return_counts=True)
    logits, loss = alone(model, batch["ids"][real].split(lengths.tolist()))

    output = model(**packing["decoder_inputs"](batch, model.dtype))
    assert len(lengths) == len(sequences)
    assert_close(output.logits[real], logits)
    assert_close(output.loss, loss)


@every_model
@every_attention
def test_one_flat_row_gives_each_sample_its_own_logits_and_loss(flatten, name, attention):
    model, sequences = decoder(name, attention), tokens(5, 3, 9, 2)
    logits, loss = alone(model, sequences)
    output = model(**flatten([{"input_ids": ids} for ids in sequences]))
    assert_close(output.logits[0], logits)
    assert_close(output.loss, loss)


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("lengths", [(5, 1, 9), (4, 4), (3,)])
def test_the_flat_row_is_that_of_transformers_own_collator(flatten, labelled, lengths):
    samples = []
    for ids in tokens(*lengths):
        samples.append({"input_ids": ids.tolist(), "attention_mask": [1] * len(ids)})
        if labelled:
            samples[-1]["labels"] = ids.flip(0).tolist()
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(samples)
    assert_close(flatten(samples), {**theirs, "use_cache": False})
