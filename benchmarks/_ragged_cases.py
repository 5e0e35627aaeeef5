"""Models and ragged batches at real sizes, for the benchmarks of `exact` on a CPU."""

import numpy as np
import timm
import torch
import torchvision
import transformers

import anybatch as ab
from benchmarks._harness import shape_table
from benchmarks._models import UNet, conformer
from benchmarks._plan_tables import coco
from benchmarks._ways import sentence_lengths

BERT = {"width": 384, "depth": 6, "heads": 12}


def bert():
    sizes = {"hidden_size": BERT["width"], "intermediate_size": 4 * BERT["width"]}
    config = transformers.BertConfig(
        num_hidden_layers=BERT["depth"], num_attention_heads=BERT["heads"], **sizes
    )
    return transformers.BertModel(config)


def llama():
    sizes = {
        "hidden_size": 384,
        "intermediate_size": 1024,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
    }
    return transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=8000, num_hidden_layers=4, use_cache=False, **sizes)
    )


def vision_transformer():
    return timm.create_model("vit_small_patch16_224", dynamic_img_size=True, dynamic_img_pad=True, depth=6)


def texts(lengths):
    return [torch.randint(1000, (length,)) for length in lengths]


def recordings(count):
    """LibriSpeech's lengths, at 25 frames a second."""
    lengths = np.random.default_rng(0).choice(shape_table("librispeech")["samples"], count) // 640
    return [torch.rand(length, 80) for length in lengths.tolist()]


def random_images(count, short, long):
    sizes = np.random.default_rng(0).choice(coco(short, long), count)
    return [torch.rand(3, *size) for size in sizes.tolist()]


def planned_images(short, long):
    """The planned batch of 16 with the median padding, among those that have any."""
    sizes = coco(short, long)
    plan = [rows for rows in ab.BatchSampler(sizes, batch_size=16) if len(rows) == 16]
    plan = [rows for rows in plan if np.ptp(sizes[rows], axis=0).any()]
    plan.sort(key=lambda rows: sizes[rows].max(axis=0).prod() / sizes[rows].prod(axis=1).sum())
    return [torch.rand(3, *size) for size in sizes[plan[len(plan) // 2]].tolist()]


resnet18, resnet50 = torchvision.models.resnet18, torchvision.models.resnet50
CASES = {
    "BERT, 384 wide, 32 random lengths": lambda: (bert(), texts(sentence_lengths(32, 256, seed=1))),
    "BERT, one text of 512 tokens among 7 of 20": lambda: (bert(), texts([512] + [20] * 7)),
    "Llama, 384 wide, 16 random lengths": lambda: (llama(), texts(sentence_lengths(16, 256))),
    "Conformer, 8 of LibriSpeech's lengths": lambda: (conformer(), recordings(8)),
    "ViT-S with 6 layers, 16 random images at 160/272": lambda: (
        vision_transformer(),
        random_images(16, 160, 272),
    ),
    "ResNet-18, 8 random images at 600/1024": lambda: (resnet18(), random_images(8, 600, 1024)),
    "ResNet-18, 16 random images at 100/171": lambda: (resnet18(), random_images(16, 100, 171)),
    "ResNet-18, one image at 600/1024 among 7 at 64/110": lambda: (
        resnet18(),
        random_images(1, 600, 1024) + random_images(7, 64, 110),
    ),
    "U-Net, 16 random images at 100/171": lambda: (UNet(bilinear=True), random_images(16, 100, 171)),
    "ResNet-50, 16 planned images at 100/171": lambda: (resnet50(), planned_images(100, 171)),
    "ResNet-18, 16 planned images at 64/110": lambda: (resnet18(), planned_images(64, 110)),
    "MobileNetV3-Small, 16 planned images at 128/220": lambda: (
        torchvision.models.mobilenet_v3_small(),
        planned_images(128, 220),
    ),
}
