"""Trained models on real data, where plain padding changes the answers."""

import numpy as np
import pytest

from tests.exact.loop import assert_close, exact, pad, torch
from tests.support import data_path, missing, need

pytestmark = pytest.mark.timeout(600)


def download(load, name):
    try:
        return load(name)
    except OSError as error:
        return missing(f"{name} cannot be loaded from the Hugging Face Hub: {error}")


@torch.no_grad()
def test_resnet18_on_coco():
    timm, pillow = need("timm"), need("PIL.Image")
    model = download(lambda name: timm.create_model(name, pretrained=True), "resnet18.a1_in1k").eval()
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    paths = sorted(data_path("coco/images").glob("*.jpg"))[:20]
    # Every other pixel, which brings the photos to the scale that the model was trained at.
    photos = [torch.tensor(np.asarray(pillow.open(path))[::2, ::2]).permute(2, 0, 1) for path in paths]
    images = [(photo / 255 - mean) / deviation for photo in photos]
    alone, fast = torch.cat([model(x[None]) for x in images]), exact(model, strict=True)
    batches = [pad(images[start : start + 10], 0) for start in range(0, len(images), 10)]
    found = torch.cat([fast(*batch) for batch in batches])
    assert_close(found, alone)
    assert torch.equal(found.argmax(1), alone.argmax(1))
    assert (model(batches[0][0]) - alone[:10]).abs().max() > 0.5


@torch.no_grad()
def test_wav2vec2_on_librispeech():
    transformers, soundfile, name = need("transformers"), need("soundfile"), "facebook/wav2vec2-base-960h"
    model = download(transformers.Wav2Vec2ForCTC.from_pretrained, name).eval()
    tokenizer = download(transformers.Wav2Vec2CTCTokenizer.from_pretrained, name)
    clips = [
        torch.from_numpy(soundfile.read(path, dtype="float32")[0])
        for path in data_path("audio").glob("*.flac")
    ]
    clips = [(x - x.mean()) / x.std() for x in sorted(clips, key=len)]
    fast = exact(model, strict=True)
    # The five shortest clips, dealt so that each batch has clips of quite different lengths.
    for chosen in clips[0:5:2], clips[1:5:2]:
        for clip, output in zip(chosen, fast.per_sample(*pad(chosen)), strict=True):
            alone = model(clip[None]).logits
            # This model magnifies rounding: alone, its float32 logits are up to 1.7e-4 from its float64 ones.
            assert_close(output.logits, alone, tolerance=3e-4)
            transcript = tokenizer.decode(output.logits[0].argmax(-1))
            assert transcript == tokenizer.decode(alone[0].argmax(-1))
            assert len(transcript.split()) > 2
