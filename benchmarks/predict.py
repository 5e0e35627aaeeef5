"""`predict` against a loop at batch size 1, with pretrained models and real data. It downloads the weights."""

import warnings
from functools import partial

import numpy as np
import soundfile
import torch
import torchvision
import transformers
from torch import nn
from torchvision.io import decode_image
from torchvision.transforms.functional import resize

from anybatch.torch import predict
from benchmarks._harness import DATA, interleave, main, shape_table, table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(256, 12)
        self.lstm = nn.LSTM(128, 128, 2, bidirectional=True, batch_first=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


def faster_rcnn():
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, trainable_layers=5
    )
    sizes = {"min_size": 64, "max_size": 128, "rpn_post_nms_top_n_test": 20} if DEVICE.type == "cpu" else {}
    return detection.FasterRCNN(backbone, num_classes=3, **sizes)


def sentences(count):
    lengths = np.random.default_rng(0).choice(shape_table("multi30k_en_de")["source_tokens"], count)
    return [torch.randint(1000, (length,)) for length in lengths.tolist()]


def photos(count, short, long):
    paths = np.random.default_rng(0).permutation(sorted((DATA / "coco" / "images").iterdir()))
    images = [decode_image(str(path), mode="RGB") for path in np.resize(paths, count)]
    return [resize(image, short, max_size=long) / 255 for image in images]


def recordings(count):
    paths = sorted((DATA / "audio").glob("*.flac"))[:count]
    return [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in paths]


@torch.no_grad()
def loop(model, samples):
    if hasattr(model, "roi_heads"):
        outputs = [model([image.to(DEVICE)]) for image in samples]
    else:
        outputs = [model(sample[None].to(DEVICE)) for sample in samples]
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return outputs


def compare(name, model, samples):
    model = model.eval().to(DEVICE)
    work = {
        "predict": partial(predict, model, samples, progress=False),
        "loop": partial(loop, model, samples),
    }
    once = interleave({"loop": work["loop"]}, rounds=1)["loop"]
    first = interleave({"predict": work["predict"]}, rounds=1, warmup=0)["predict"]
    seconds = interleave(work, rounds=int(np.clip(12 / once, 9, 25)), warmup=0)
    report = predict(model, samples, progress=False, with_report=True)[1]
    row = [name, f"{len(samples):,}", report.samples - report.alone, f"{len(samples) / seconds['loop']:,.1f}"]
    row += [f"{seconds['loop'] / seconds['predict']:.2f}", f"{max(first - seconds['predict'], 0):.2f}"]
    print(*row, sep="  ", flush=True)
    return row


def run(scale):
    warnings.simplefilter("error", UserWarning)
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    text = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    speech = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    detector = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    classifier = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    resnet18 = torchvision.models.resnet18()
    rows = [
        compare("MiniLM, Multi30k's lengths", text, sentences(5)),
        compare("The same", text, sentences(200 * scale)),
        compare("wav2vec2-base, LibriSpeech", speech, recordings(5) * scale),
        compare("DETR, COCO at 800/1333", detector, photos(4 * scale, 800, 1333)),
        compare("ResNet-50, COCO at 224/384", classifier, photos(24 * scale, 224, 384)),
        compare("ResNet-50, COCO at 600/1024", classifier, photos(4 * scale, 600, 1024)),
        compare("ResNet-18, COCO at 600/1024", resnet18, photos(8 * scale, 600, 1024)),
        compare("ResNet-18, COCO at 48/80", resnet18, photos(96 * scale, 48, 80)),
        compare("Bidirectional LSTM, Multi30k's lengths", Tagger(), sentences(400 * scale)),
        compare("Faster R-CNN on ResNet-18, COCO at 64/128", faster_rcnn(), photos(32 * scale, 96, 160)),
    ]
    header = [
        "Model and data",
        "Samples",
        "In batches",
        "Loop, samples a second",
        "Speed-up",
        "First call, seconds more",
    ]
    place = f"{torch.get_num_threads()} CPU threads" if DEVICE.type == "cpu" else torch.cuda.get_device_name()
    return f"""## predict

The speed of `predict` with its defaults over that of a loop at batch size 1, on {place}. The first four models have
their published weights. Each time is one whole call, with its planning. The first call in a process also lowers the
model's operations, which the last column shows from a single run.

{table(header, rows)}"""


if __name__ == "__main__":
    main(run)
