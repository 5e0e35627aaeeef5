"""Small models with the norm statistics and biases of trained ones: fresh values hide leaks."""

import torch
from torch import nn


def trained(model):
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.6, 1.6)
            module.bias.data.normal_(0, 0.2)
    return model.eval()


def classifier():
    layers = [
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3, 2, 1),
    ]
    return trained(
        nn.Sequential(*layers, nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))
    )


class RowByRow(nn.Module):
    """Needs a size as a plain number, so `exact` runs it one sample at a time."""

    def forward(self, x):
        return sum(x[:, :, row] for row in range(x.shape[2]))


def images(*sizes):
    return [torch.rand(3, *size) for size in sizes or [(9, 14), (20, 11), (13, 13), (9, 14), (21, 24)]]
