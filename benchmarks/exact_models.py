"""Run torchvision's models and a spread of timm's through `exact`, and write the table in docs/exact-models.md.

Each result is saved as it comes, so a sweep that is stopped goes on where it was.
"""

import argparse
import json
import re
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import anybatch as ab
from anybatch.torch import exact
from benchmarks._harness import ROOT, table

PAGE = ROOT / "docs" / "exact-models.md"
TOLERANCE = 1e-4
TIMM = """resnet18d resnetv2_50 resnetblur50 res2net50_26w_4s resnest14d seresnet18 ecaresnet26t skresnet18 gcresnet33ts
    regnety_002 regnetz_b16 repvgg_a0 mobileone_s0 dla34 dpn68 densenet121 ese_vovnet19b_dw cspdarknet53 hrnet_w18_small
    legacy_xception xception41 inception_v4 nf_resnet26 dm_nfnet_f0 tf_efficientnet_b0 tf_efficientnetv2_b0 mixnet_s
    efficientnet_cc_b0_4e mobilenetv4_conv_small mobilenetv4_hybrid_medium ghostnet_100 rexnet_100 lcnet_050 hgnetv2_b0
    convnext_atto convnextv2_atto inception_next_atto fasternet_t0 starnet_s050 focalnet_tiny_srf poolformer_s12
    caformer_s18 mambaout_femto edgenext_xx_small efficientvit_b0 fastvit_t8 repvit_m0_9 mobilevit_xxs mobilevitv2_050
    pvt_v2_b0 twins_pcpvt_small davit_tiny xcit_nano_12_p16_224 coat_lite_tiny tiny_vit_5m_224 vit_tiny_patch16_224
    eva02_tiny_patch14_224 swin_tiny_patch4_window7_224 levit_128s mixer_s32_224"""
DYNAMIC = {"vit_tiny_patch16_224", "eva02_tiny_patch14_224"}


def calibrated(model, shape):
    """Give an untrained model statistics that fit its activations, and biases. Fresh values would hide leaks."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.squeeze().ndim == 1:
                if name.endswith(("weight", "gamma", "layer_scale", "scale", "gain")):
                    tensor.uniform_(0.3, 0.8)
                elif name.endswith(("bias", "running_mean")):
                    tensor.normal_(0, 0.2)
        norms = [
            module for module in model.eval().modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
        ]
        for norm in norms:
            norm.train().momentum = 1.0
        if norms:
            model(torch.randn(2, *shape))
        for norm in norms:
            # Two images are too few for a variance near zero to mean anything.
            norm.running_var += norm.running_var.mean()
    return model.eval()


def catalogue():
    """Each model's name, with a function that builds it."""
    import timm
    from torchvision import models

    found = {}
    for name in sorted(set(models.list_models()) - set(models.list_models(models.quantization))):
        family = models.get_model_builder(name).__module__.split(".")[2]
        options = {"weights_backbone": None} if family in ("detection", "segmentation") else {}
        options |= {"init_weights": False} if family in ("vgg", "googlenet", "inception") else {}
        options |= (
            {"image_size": 56 if name.endswith("_14") else 64} if family == "vision_transformer" else {}
        )
        if family == "detection" and not name.startswith("ssd"):
            options |= {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_test": 5}
        found[f"torchvision/{name}"] = partial(models.get_model, name, **options)
    for name in TIMM.split():
        options = {"dynamic_img_size": True, "dynamic_img_pad": True} if name in DYNAMIC else {}
        found[f"timm/{name}"] = partial(timm.create_model, name, **options)
    return found


def candidates(model):
    """Lists of sample shapes, from the most ragged. Each makes two batches."""
    family = type(model).__module__
    if ".video." in family:
        yield [(3, 5, 33, 47), (3, 9, 41, 35), (3, 4, 37, 37), (3, 7, 45, 33)]
        yield [(3, 16, 224, 229), (3, 17, 231, 224)]
        yield [(3, 16, 224, 224)] * 2
        return
    if "optical_flow" in family:
        yield [(3, 128, 144), (3, 136, 128), (3, 128, 128), (3, 144, 128)]
    yield [(3, 65, 99), (3, 93, 71), (3, 67, 66), (3, 80, 96)]
    yield [(3, 77, 109), (3, 103, 81), (3, 79, 78), (3, 90, 96)]
    yield [(3, 64, 128), (3, 96, 64), (3, 64, 64), (3, 64, 96)]
    yield [(3, 64, 64)] * 4
    yield [(3, 56, 56)] * 4
    yield [(3, 224, 224)] * 2


class Frames(nn.Module):
    """Optical flow, from an image to its mirror image."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x, x.flip(3), num_flow_updates=2)


def error(found, expected):
    """The largest difference, as a share of each output's largest value."""
    pairs = [
        (a, b) for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True) if torch.is_tensor(b)
    ]
    assert all(a.shape == b.shape and b.isfinite().all() for a, b in pairs)
    return max(
        [0.0, *(float((a - b).abs().max() / b.abs().max().clamp(min=1e-30)) for a, b in pairs if b.numel())]
    )


@torch.no_grad()
def measure(build):
    torch.manual_seed(0)
    model = build().eval()
    lists = candidates(model)
    model = Frames(model) if "optical_flow" in type(model).__module__ else model
    if hasattr(model, "heads"):
        nn.init.normal_(model.heads.head.weight)
    for shapes in lists:
        samples = [torch.randn(shape) for shape in shapes]
        try:
            expected = [
                calibrated(model, shapes[0])(samples[0][None]),
                *(model(x[None]) for x in samples[1:]),
            ]
        except (RuntimeError, AssertionError, ValueError):
            continue
        break
    fast, found, notes = exact(model), [], []
    for chosen in (samples[:3], samples[2:]) if len(samples) > 2 else (samples,):
        batch, sizes = ab.Collate(
            {"": ab.Pad(axes=range(1, len(shapes[0])), fill=float("nan"))}, with_sizes=True
        )(chosen)
        found += fast.per_sample(batch, sizes)
        notes += fast.fallbacks
    worst = error(found, expected[:3] + expected[2:])
    whole = [note for note in notes if note.startswith("the model")]
    verdict = (
        "WRONG"
        if not worst <= TOLERANCE
        else "per sample"
        if whole
        else "partly per sample"
        if notes
        else "fast"
    )
    paths = len(fast._runner.recordings())
    remark = f"{len(shapes)} sizes took {paths} paths" if paths > 1 else ""
    detail = (whole or notes or ["run at its one size" if len(set(shapes)) == 1 else remark])[0]
    leak, at = None, 2 % len(samples)
    if torch.is_tensor(expected[at]) and len(set(shapes)) > 1:
        plain = model(ab.collate(samples[:3])[at][None])
        leak = error(plain, expected[at]) if plain.shape == expected[at].shape else None
    return {
        "verdict": verdict,
        "error": worst,
        "leak": leak,
        "detail": detail.splitlines()[0][:120] if detail else "",
    }


def rounded(number):
    return "" if number is None else f"{number:.0e}" if number else "0"


def report(results):
    counts = Counter(result["verdict"] for result in results.values())
    parts = ["; ".join(f"{verdict}: {count}" for verdict, count in counts.most_common()).capitalize() + "."]
    for library in ("torchvision", "timm"):
        rows = [
            (
                f"`{name.partition('/')[2]}`",
                r["verdict"],
                *map(rounded, (r.get("error"), r.get("leak"))),
                r["detail"],
            )
            for name, r in sorted(results.items())
            if name.startswith(library)
        ]
        version = __import__(library).__version__.partition("+")[0]
        parts += [
            f"## {library} {version}",
            table(["Model", "Runs", "Error", "Plain padding", "Why, or remark"], rows),
        ]
    return "\n\n".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="?", help="run the models that match this pattern again, and write no page"
    )
    parser.add_argument(
        "--results", type=Path, default=Path(tempfile.gettempdir()) / "anybatch-exact-models.json"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for name, build in catalogue().items():
        if re.search(options.only, name) if options.only else name not in results:
            results[name] = measure(build)
            print(name, *results[name].values(), flush=True)
            options.results.write_text(json.dumps(results))
    if not options.only:
        introduction = PAGE.read_text("utf-8").partition("<!-- results -->")[0]
        PAGE.write_text(f"{introduction}<!-- results -->\n{report(results)}\n", "utf-8")
    raise SystemExit(any(result["verdict"] == "WRONG" for result in results.values()))


if __name__ == "__main__":
    main()
