"""Whole models against the loop, gradients included, with nothing falling back."""

import pytest

from benchmarks._vision_cases import calibrated
from tests.exact.loop import assert_exact, disturb, draw, exact, torch
from tests.exact_models import architectures
from tests.support import need

nn = torch.nn
IMAGES = [(3, 33, 71), (3, 67, 41), (3, 37, 35)]
SMALL_IMAGES = [(3, 17, 43), (3, 35, 21)]
CLIPS = [(3, 5, 17, 21), (3, 9, 19, 11), (3, 2, 9, 19)]
TORCHVISION = """resnet50 convnext_tiny efficientnet_b0 mobilenet_v3_large vgg11 fcn_resnet50 deeplabv3_resnet50
    r3d_18 resnet_fpn"""
LENGTHS = [23, 1, 7, 40]


def torchvision_model(name):
    models = need("torchvision.models")
    if name == "resnet_fpn":
        return models.detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    if name == "vgg11":
        # Its own classifier has 120 million weights, and sees nothing ragged.
        with torch.device("meta"):
            model = models.vgg11(init_weights=False)
        model.features = models.vgg.make_layers(models.vgg.cfgs["A"])
        model.classifier = nn.Linear(512 * 7 * 7, 10)
        return model
    if name.endswith("_resnet50"):
        return models.get_model(name, weights_backbone=None)
    return models.get_model(name)


def shortened(model):
    """Keep two blocks of each stage. The later ones repeat the second, and the sweep of models runs them."""
    for module in list(model.modules()):
        if isinstance(module, nn.Sequential) and type(module[0]).__name__ in ("Bottleneck", "CNBlock"):
            del module[2:]
    return model


@pytest.mark.parametrize("name", TORCHVISION.split())
def test_torchvision(name):
    torch.manual_seed(0)
    shapes = CLIPS if name == "r3d_18" else IMAGES
    model = calibrated(shortened(torchvision_model(name)), shapes[1])
    if not name.endswith("_resnet50"):
        assert_exact(model, draw(shapes), extra=1)
        return
    # Among so many activations, float32 rounding takes one across a ReLU's kink, which moves the gradient by a step.
    assert_exact(model.double(), draw(SMALL_IMAGES, dtype=torch.float64), extra=1, tolerance=1e-10)


def test_u_net():
    fast = exact(model := disturb(architectures.UNet()).eval(), strict=True)
    for shapes in (IMAGES, [(3, 4, 4), (3, 16, 6), (3, 7, 30)]):
        assert_exact(model, draw(shapes), fast=fast)


def sentences(lengths):
    return [torch.randint(50, (n,), generator=torch.Generator().manual_seed(n)) for n in lengths]


def test_bidirectional_lstm():
    assert_exact(architectures.Tagger(), sentences(LENGTHS))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_encoder(norm_first, grad):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first)
    model = disturb(nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)).eval()
    assert_exact(model, draw([(n, 16) for n in LENGTHS]), grad=grad)


def test_transformer_with_two_ragged_inputs():
    assert_exact(disturb(architectures.Translator()).eval(), sentences(LENGTHS), sentences([3, 9, 7, 2]))


def test_conformer():
    samples = draw([(n, 16) for n in LENGTHS])
    assert_exact(disturb(architectures.Conformer()).eval(), samples, list(torch.tensor(LENGTHS)))
