"""`exact` against the loop, plain padding and hand-packed code, at real sizes."""

from functools import partial

import numpy as np
import torch

from benchmarks._harness import interleave, main, table
from benchmarks._models import Bert, packed_tokens
from benchmarks._ragged_cases import BERT, CASES
from benchmarks._ways import padding_of, passes, peak_bytes, ways

SECONDS = 24
"""For the rounds of one comparison."""
TEXTS = next(iter(CASES))


def timed(work):
    """Medians. Plain padding gets a single run where it is far behind."""
    once = interleave(work, rounds=1)
    close = {
        name: run for name, run in work.items() if name != "plain" or once[name] < max(2, 2 * once["exact"])
    }
    rounds = int(np.clip(SECONDS / sum(once[name] for name in close), 5, 31))
    return {**once, **interleave(close, rounds=rounds, warmup=0)}


def compare(name, scale):
    model, samples = CASES[name]()
    row, by_hand = [name, f"{padding_of(samples):.0%}"], []
    for training in (False, True):
        work = ways(model.train(training), [samples] * scale)
        if name == TEXTS:
            twin = Bert(**BERT, attention_dropout=0.1).train(training)
            work["hand"] = partial(passes, twin, twin.packed, [packed_tokens(samples)] * scale)
        seconds = timed(work)
        row += [
            f"{seconds['exact'] * 1e3:,.0f}",
            *(f"{seconds[way] / seconds['exact']:.2f}" for way in ("loop", "plain")),
        ]
        row.append(f"{peak_bytes(work['exact']) / peak_bytes(work['plain']):.2f}")
        if name == TEXTS:
            by_hand.append(seconds["hand"] / seconds["exact"])
    print(*row, *by_hand, sep="  ", flush=True)
    return row, by_hand


def checkpointing():
    """For `exact` and for plain padding: the peak of a training step with checkpoints over that without."""
    model, samples = CASES[TEXTS]()
    work = ways(model.train(), [samples])
    before = [peak_bytes(work[way]) for way in ("exact", "plain")]
    model.activation_checkpointing_enable()
    work["exact"]()
    return [peak_bytes(work[way]) / peak for way, peak in zip(("exact", "plain"), before)]


def run(scale: int = 1) -> str:
    torch.manual_seed(0)
    rows, by_hand = zip(*(compare(name, scale) for name in CASES))
    (forward, training), (ours, theirs) = by_hand[0], checkpointing()
    threads = torch.get_num_threads()
    columns = ["Against the loop", "Against plain padding", "Memory"]
    return f"""## Exact batches

One ragged batch through `exact` with its defaults, in float32 on {threads} CPU threads. Images have COCO's
shapes, and BERT and Llama are those of Transformers. The ratios are the speed of `exact` over that of the other way.
Plain padding has the usual attention mask for texts, and gives wrong results for the rest. Where it is far behind, it
is timed once. In training the loop gives BatchNorm one sample at a time, which is another result. Memory is the peak
of `exact` over that of plain padding. Each batch is run several times, so the libraries know its shapes;
[training on random batches](#training-on-random-batches) measures new ones.

{table(["Forward", "Padding", "Milliseconds", *columns], [row[:6] for row in rows])}

{table(["Forward and backward", "Milliseconds", *columns], [row[:1] + row[6:] for row in rows])}

Against a BERT that is rewritten by hand to take packed tokens, the first row runs at {forward:.2f} of its speed
forward, and {training:.2f} in training. With activation checkpointing its peak falls to {ours:.2f} of what it was,
and that of plain padding to {theirs:.2f}."""


if __name__ == "__main__":
    main(run)
