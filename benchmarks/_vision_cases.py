"""Every torchvision model and a spread of timm's, at full size, each with the most ragged images that it takes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from benchmarks._exact_check import Case

TIMM = """resnet18d resnetv2_50 resnetblur50 res2net50_26w_4s resnest14d seresnet18 ecaresnet26t skresnet18 gcresnet33ts
    regnety_002 regnetz_b16 repvgg_a0 mobileone_s0 dla34 dpn68 densenet121 ese_vovnet19b_dw cspdarknet53 hrnet_w18_small
    legacy_xception xception41 inception_v4 nf_resnet26 dm_nfnet_f0 tf_efficientnet_b0 tf_efficientnetv2_b0 mixnet_s
    efficientnet_cc_b0_4e mobilenetv4_conv_small mobilenetv4_hybrid_medium ghostnet_100 rexnet_100 lcnet_050 hgnetv2_b0
    convnext_atto convnextv2_atto inception_next_atto fasternet_t0 starnet_s050 focalnet_tiny_srf poolformer_s12
    caformer_s18 mambaout_femto edgenext_xx_small efficientvit_b0 fastvit_t8 repvit_m0_9 mobilevit_xxs mobilevitv2_050
    pvt_v2_b0 twins_pcpvt_small davit_tiny xcit_nano_12_p16_224 coat_lite_tiny tiny_vit_5m_224 vit_tiny_patch16_224
    eva02_tiny_patch14_224 swin_tiny_patch4_window7_224 levit_128s mixer_s32_224"""
DYNAMIC = {"vit_tiny_patch16_224", "eva02_tiny_patch14_224"}


def calibrated(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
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


def candidates(model: nn.Module) -> Iterator[list[tuple[int, ...]]]:
    """Lists of sample shapes, from the most ragged."""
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


@torch.no_grad()
def make_case(build: Callable[[], nn.Module]) -> Case:
    model = build().eval()
    choices = candidates(model)
    if "optical_flow" in type(model).__module__:
        model = Frames(model)
    if hasattr(model, "heads"):
        nn.init.normal_(model.heads.head.weight)
    for shapes in choices:
        samples = [torch.randn(shape) for shape in shapes]
        try:
            calibrated(model, shapes[0])
            for sample in samples:
                model(sample[None])
        except (RuntimeError, AssertionError, ValueError):
            continue
        if ".detection." in type(model).__module__:
            # Untrained scores tie in float32, and then rounding decides the order of the boxes.
            model, samples = model.double(), [sample.double() for sample in samples]
        return Case(model, samples, remark="takes one size" if len(set(shapes)) == 1 else "")
    raise ValueError(f"{type(model).__name__} takes none of the sizes.")


def torchvision_cases() -> dict[str, Callable[[], Case]]:
    from torchvision import models

    cases = {}
    for name in sorted(set(models.list_models()) - set(models.list_models(models.quantization))):
        family = models.get_model_builder(name).__module__.split(".")[2]
        options = {}
        if family in ("detection", "segmentation"):
            options["weights_backbone"] = None
        if family in ("vgg", "googlenet", "inception"):
            options["init_weights"] = False
        if family == "vision_transformer":
            options["image_size"] = 56 if name.endswith("_14") else 64
        if family == "detection" and not name.startswith("ssd"):
            options |= {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_test": 5}
        cases[name] = partial(make_case, partial(models.get_model, name, **options))
    return cases


def timm_cases() -> dict[str, Callable[[], Case]]:
    import timm

    cases = {}
    for name in sorted(TIMM.split()):
        options = {}
        if name in DYNAMIC:
            options = {"dynamic_img_size": True, "dynamic_img_pad": True}
        cases[name] = partial(make_case, partial(timm.create_model, name, **options))
    return cases
