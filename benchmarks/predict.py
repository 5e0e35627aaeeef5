"""`predict` against a loop at batch size 1, for models on which batches win and models on which they lose."""

import warnings
from functools import partial

import numpy as np
import torch
import torchvision
from torch import nn

from anybatch.geometry import resized_size
from anybatch.torch import predict
from benchmarks._harness import interleave, main, shape_table, table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(256, 12)
        self.lstm = nn.LSTM(128, 128, 2, bidirectional=True, batch_first=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


def encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.Sequential(nn.Embedding(1000, 256), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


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


def photos(count, short):
    coco = shape_table("coco_val2017")
    sizes = np.random.default_rng(0).choice(np.stack([coco["height"], coco["width"]], 1), count)
    return [torch.rand(3, *size) for size in resized_size(sizes, short=short, long=short * 5 // 3).tolist()]


@torch.no_grad()
def loop(model, samples):
    if hasattr(model, "roi_heads"):
        return [{key: x.cpu() for key, x in model([image.to(DEVICE)])[0].items()} for image in samples]
    return [model(sample[None].to(DEVICE))[0].cpu() for sample in samples]


def compare(name, model, samples):
    model = model.eval().to(DEVICE)
    work = {
        route: partial(predict, model, samples, route=route, progress=False)
        for route in ("fastest", "batched")
    }
    work["loop"] = partial(loop, model, samples)
    loop(model, samples[:2])
    seconds = interleave(work, rounds=5, warmup=0)
    ours = [f"{seconds['loop'] / seconds[route]:.2f}x" for route in ("fastest", "batched")]
    return [name, f"{len(samples):,}", f"{len(samples) / seconds['loop']:,.1f}", *ours]


def run(scale):
    warnings.simplefilter("error", UserWarning)  # A fallback would not be the route that the table names.
    torch.manual_seed(0)
    resnet, large = torchvision.models.resnet18, 192 if DEVICE.type == "cpu" else 600
    rows = [
        compare("Bidirectional LSTM, Multi30k lengths", Tagger(), sentences(400 * scale)),
        compare("Transformer encoder, Multi30k lengths", encoder(), sentences(400 * scale)),
        compare("ResNet-18, COCO shapes, short side 48", resnet(), photos(96 * scale, 48)),
        compare(f"ResNet-18, COCO shapes, short side {large}", resnet(), photos(40 * scale, large)),
        compare("Faster R-CNN on ResNet-18, COCO shapes", faster_rcnn(), photos(32 * scale, 96)),
    ]
    header = ["Model and data", "Samples", "Loop, samples a second", "`predict`", '`route="batched"`']
    place = f"{torch.get_num_threads()} CPU threads" if DEVICE.type == "cpu" else torch.cuda.get_device_name()
    return (
        "## predict\n\n"
        f"Speed relative to a loop at batch size 1, with `batch_size=16`, on {place}. Each time is one whole call, "
        "with its planning, its first pass through `exact` and its trials.\n\n" + table(header, rows)
    )


if __name__ == "__main__":
    main(run)
