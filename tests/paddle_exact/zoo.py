"""Real architectures with random weights. `small` ones have the same blocks, but fewer and narrower."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.vision import models

from tests.support import need

IMAGES = ((3, 70, 101), (3, 96, 65), (3, 81, 83))
IMAGES_BY_32 = ((3, 64, 128), (3, 96, 64), (3, 96, 96))
"""For necks that double a level and add it to the one below, which takes sides that halve evenly."""
TOKENS = ((23,), (7,), (16,))
FRAMES = ((23, 12), (7, 12), (16, 12))
WAVES = ((1, 1500), (1, 811), (1, 1203))
VIDEOS = ((3, 8, 30, 41), (3, 5, 37, 26), (3, 7, 32, 32))
VOCABULARY = 50


@dataclass(frozen=True)
class Entry:
    data: str
    build: Callable[[bool], nn.Layer]
    shapes: tuple[tuple[int, ...], ...]

    def samples(self, shapes=None):
        rng = np.random.default_rng(0)
        if self.data == "tokens":
            return [rng.integers(1, VOCABULARY, shape) for shape in shapes or self.shapes]
        return [rng.normal(size=shape).astype("float32") for shape in shapes or self.shapes]

    def model(self, *, small=False):
        paddle.seed(0)
        model = self.build(small)
        enliven(model, paddle.to_tensor(np.stack(self.samples([self.shapes[0]] * 4))))
        return model


def enliven(model, batch):
    """New models shrink their input to nothing, or ignore it. Give them weights and statistics that do not."""
    for layer in model.sublayers():
        if isinstance(layer, (nn.Conv1D, nn.Conv2D, nn.Conv3D)):
            deviation = float(np.prod(layer.weight.shape[1:])) ** -0.5
            layer.weight.set_value(paddle.normal(0.0, deviation, layer.weight.shape))
    for parameter in model.parameters():
        if parameter.ndim == 1 and not parameter.stop_gradient:
            parameter.set_value(parameter + paddle.uniform(parameter.shape, min=-0.2, max=0.2))
    norms = [layer for layer in model.sublayers() if hasattr(layer, "_variance")]
    momenta = [layer._momentum for layer in norms]
    model.eval()
    for layer in norms:
        layer.training, layer._momentum = True, 0.0
    with paddle.no_grad():
        model(batch)
    for layer, momentum in zip(norms, momenta):
        layer._momentum = momentum
        # Four pooled samples have next to no variance, and dividing by that would magnify rounding.
        layer._variance.set_value(layer._variance + 0.1)
    model.eval()


def conv_norm(inputs, outputs, window, stride=1, groups=1):
    convolution = nn.Conv2D(inputs, outputs, window, stride, "SAME", groups=groups, bias_attr=False)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs, epsilon=1e-3))


class InvertedBlock(nn.Layer):
    def __init__(self, inputs, outputs, expansion, window, stride):
        super().__init__()
        wide = inputs * expansion
        self.widen = nn.Sequential(conv_norm(inputs, wide, 1), nn.Swish()) if expansion > 1 else nn.Identity()
        self.spatial = conv_norm(wide, wide, window, stride, groups=wide)
        self.squeeze, self.excite = nn.Conv2D(wide, inputs // 4, 1), nn.Conv2D(inputs // 4, wide, 1)
        self.narrow = conv_norm(wide, outputs, 1)
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        y = F.swish(self.spatial(self.widen(x)))
        gate = F.sigmoid(self.excite(F.swish(self.squeeze(F.adaptive_avg_pool2d(y, 1)))))
        y = self.narrow(y * gate)
        return x + y if self.is_residual else y


def efficientnet(small):
    """B0, with the SAME padding of the original."""
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)]
    stages += [(6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    layers, width = [conv_norm(3, 32, 3, 2), nn.Swish()], 32
    for expansion, outputs, count, stride, window in stages[:3] if small else stages:
        for index in range(count):
            layers.append(InvertedBlock(width, outputs, expansion, window, 1 if index else stride))
            width = outputs
    head = [conv_norm(width, 4 * width, 1), nn.Swish(), nn.AdaptiveAvgPool2D(1), nn.Flatten()]
    return nn.Sequential(*layers, *head, nn.Linear(4 * width, 10))


class TextEncoder(nn.Layer):
    def __init__(self, small):
        super().__init__()
        width, depth = (32, 2) if small else (256, 6)
        self.words, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(512, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, depth)
        self.head = nn.Linear(width, 10)

    def forward(self, ids):
        states = self.encoder(8 * self.words(ids) + self.places(paddle.arange(ids.shape[1])))
        return states, self.head(states.mean(1))


class Recurrent(nn.Layer):
    def __init__(self, kind, small):
        super().__init__()
        width = 16 if small else 256
        self.recurrent = kind(FRAMES[0][1], width, num_layers=2, direction="bidirect")
        self.head = nn.Linear(2 * width, 10)

    def forward(self, frames):
        outputs, last = self.recurrent(frames)
        return self.head(outputs[:, -1]), outputs, last


def waveform_classifier(small):
    """M5: convolutions on raw audio."""
    width = 8 if small else 128
    layers = []
    for inputs, outputs, window, stride in (
        (1, width, 80, 4),
        (width, width, 3, 1),
        (width, 2 * width, 3, 1),
    ):
        convolution = nn.Conv1D(inputs, outputs, window, stride, padding=window // 2)
        layers += [convolution, nn.BatchNorm1D(outputs), nn.ReLU(), nn.MaxPool1D(4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1D(1), nn.Flatten(), nn.Linear(2 * width, 10))


class VideoBlock(nn.Layer):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first = [nn.Conv3D(inputs, outputs, 3, stride, 1), nn.BatchNorm3D(outputs), nn.ReLU()]
        self.main = nn.Sequential(*first, nn.Conv3D(outputs, outputs, 3, 1, 1), nn.BatchNorm3D(outputs))
        self.skip = nn.Identity() if stride == 1 else nn.Conv3D(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.main(x) + self.skip(x))


def video_resnet(small):
    """R3D-18."""
    widths = [8, 16] if small else [64, 64, 128, 128, 256, 256, 512, 512]
    width = widths[0]
    layers = [nn.Conv3D(3, width, (3, 7, 7), (1, 2, 2), (1, 3, 3)), nn.BatchNorm3D(width), nn.ReLU()]
    for outputs in widths:
        layers.append(VideoBlock(width, outputs, 1 if outputs == width else 2))
        width = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3D(1), nn.Flatten(), nn.Linear(width, 10))


def resnet(small):
    model = models.resnet50(num_classes=10)
    if small:
        for name in ("layer1", "layer2", "layer3", "layer4"):
            setattr(model, name, getattr(model, name)[0])
    return model


def segmenter(name, backbone=None, **options):
    def build(small):
        zoo = need("paddleseg.models")
        parts = []
        if backbone:
            kind, settings = backbone(small)
            parts.append(getattr(zoo.backbones, kind)(**settings))
        return getattr(zoo, name)(4, *parts, **options)

    return build


def dilated_resnet(small):
    return "ResNet18_vd" if small else "ResNet50_vd", {"output_stride": 8}


class Features(nn.Layer):
    """A detector as far as its head."""

    def __init__(self, backbone, neck):
        super().__init__()
        self.backbone, self.neck = backbone, neck

    def forward(self, images):
        return self.neck(self.backbone({"image": images}))


def detector(parts):
    def build(small):
        modeling = need("ppdet.modeling")
        backbone, make_neck = parts(modeling, small)
        return Features(backbone, make_neck([level.channels for level in backbone.out_shape]))

    return build


def resnet_fpn(modeling, small):
    backbone = modeling.ResNet(18 if small else 50, freeze_at=0, return_idx=[0, 1, 2, 3])
    return backbone, lambda widths: modeling.FPN(widths, 32 if small else 256)


def cspresnet_pan(modeling, small):
    scale = {"depth_mult": 0.33, "width_mult": 0.125 if small else 0.5}
    backbone = modeling.CSPResNet(return_idx=[1, 2, 3], use_large_stem=True, **scale)
    return backbone, lambda widths: modeling.CustomCSPPAN(
        widths, [768, 384, 192], act="swish", spp=True, **scale
    )


def lcnet_pan(modeling, small):
    backbone = modeling.LCNet(0.25 if small else 1.0, feature_maps=[3, 4, 5])
    return backbone, lambda widths: modeling.LCPAN(widths, 16 if small else 96, num_features=4)


def darknet_fpn(modeling, small):
    return modeling.DarkNet(), modeling.YOLOv3FPN


def cspdarknet_pan(modeling, small):
    backbone = modeling.CSPDarkNet(depth_mult=0.33, width_mult=0.125 if small else 0.5)
    return backbone, lambda widths: modeling.YOLOCSPPAN(0.33, widths)


ZOO = {
    "ResNet-50": Entry("images", resnet, IMAGES),
    "MobileNetV3": Entry(
        "images",
        lambda small: (models.mobilenet_v3_small if small else models.mobilenet_v3_large)(num_classes=10),
        IMAGES,
    ),
    "EfficientNet-B0": Entry("images", efficientnet, IMAGES),
    "ShuffleNetV2": Entry("images", lambda _: models.shufflenet_v2_x0_5(num_classes=10), IMAGES),
    "PaddleSeg U-Net": Entry("images", segmenter("UNet"), ((3, 35, 50), (3, 48, 33), (3, 41, 42))),
    "PaddleSeg PP-LiteSeg": Entry("images", segmenter("PPLiteSeg", lambda _: ("STDC1", {})), IMAGES),
    "PaddleSeg BiSeNetV2": Entry("images", segmenter("BiSeNetV2"), IMAGES),
    "PaddleSeg DeepLabV3+": Entry(
        "images", segmenter("DeepLabV3P", dilated_resnet, backbone_indices=(0, 3)), IMAGES
    ),
    "PaddleDetection ResNet-50, FPN": Entry("images", detector(resnet_fpn), IMAGES_BY_32),
    "PaddleDetection CSPResNet, CSPPAN": Entry("images", detector(cspresnet_pan), IMAGES_BY_32),
    "PaddleDetection LCNet, LCPAN": Entry("images", detector(lcnet_pan), IMAGES_BY_32),
    "PaddleDetection DarkNet-53, YOLOv3FPN": Entry("images", detector(darknet_fpn), IMAGES_BY_32),
    "PaddleDetection CSPDarkNet, YOLOCSPPAN": Entry("images", detector(cspdarknet_pan), IMAGES_BY_32),
    "Transformer encoder": Entry("tokens", TextEncoder, TOKENS),
    "LSTM": Entry("sequences", lambda small: Recurrent(nn.LSTM, small), FRAMES),
    "GRU": Entry("sequences", lambda small: Recurrent(nn.GRU, small), FRAMES),
    "M5": Entry("audio", waveform_classifier, WAVES),
    "R3D-18": Entry("video", video_resnet, VIDEOS),
}


def with_gradients(model):
    """Paddle's recurrent layers have none in evaluation mode."""
    for layer in model.sublayers():
        if isinstance(layer, nn.layer.rnn.RNNBase):
            layer.train()
    return model


def in_float64(model, samples):
    """In float32, rounding may put one of a million activations on the other side of a ReLU's kink."""
    for parameter in model.parameters():
        parameter.data = parameter.astype("float64")
    return model, [sample.astype("float64") if sample.dtype.kind == "f" else sample for sample in samples]
