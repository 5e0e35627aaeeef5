"""Ordinary models for ragged batches, in PyTorch alone, and the rewrites that people make of them by hand."""

import torch
import torch.nn.functional as F
from torch import nn


class BertLayer(nn.Module):
    def __init__(self, width, heads, attention_dropout):
        super().__init__()
        self.heads, self.attention_dropout = heads, attention_dropout
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x, attend):
        """`attend` takes and gives `[..., positions, heads, features]`."""
        operands = [part(x).unflatten(-1, (self.heads, -1)) for part in (self.query, self.key, self.value)]
        mixed = attend(*operands, self.attention_dropout * self.training).flatten(-2)
        x = self.first_norm(x + self.dropout(self.out(mixed)))
        return self.second_norm(x + self.dropout(self.feed(x)))


class Bert(nn.Module):
    def __init__(self, width=768, depth=12, heads=12, words=30522, attention_dropout=0.0):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(512, width)
        self.norm = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1))
        self.layers = nn.ModuleList(BertLayer(width, heads, attention_dropout) for _ in range(depth))

    def forward(self, ids, mask=None):
        allowed = None if mask is None else mask.bool()[:, None, None]
        places = torch.arange(ids.shape[1], device=ids.device)
        return self._encode(ids, places, lambda *operands: _attend(*operands, allowed))

    def packed(self, ids, places, lengths, offsets):
        """By hand, on `[tokens]` that the loader has laid end to end. The result stays packed."""

        def attend(query, key, value, dropout):
            if ids.is_cuda:
                from torch.nn.attention.varlen import varlen_attn

                return varlen_attn(query, key, value, offsets, offsets, max(lengths), max(lengths))
            samples = zip(*(x[None].split(lengths, 1) for x in (query, key, value)))
            return torch.cat([_attend(*operands, dropout) for operands in samples], 1)[0]

        return self._encode(ids, places, attend)

    def _encode(self, ids, places, attend):
        x = self.norm(self.words(ids) + self.places(places))
        for layer in self.layers:
            x = layer(x, attend)
        return x


def _attend(query, key, value, dropout, allowed=None):
    operands = [x.transpose(1, 2) for x in (query, key, value)]
    return F.scaled_dot_product_attention(*operands, allowed, dropout).transpose(1, 2)


def packed_tokens(samples):
    """The arguments of `Bert.packed`."""
    lengths, device = [len(ids) for ids in samples], samples[0].device
    places = torch.cat([torch.arange(length) for length in lengths])
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    return torch.cat(samples), places.to(device), lengths, offsets.to(device)


class UNet(nn.Module):
    """With transposed convolutions, or with bilinear steps up."""

    def __init__(self, width=16, depth=4, bilinear=False):
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(_two_convolutions, [3, *widths], widths))
        self.grow, self.up = nn.ModuleList(), nn.ModuleList()
        for own in widths[-2::-1]:
            self.grow.append(
                nn.Conv2d(2 * own, own, 1) if bilinear else nn.ConvTranspose2d(2 * own, own, 2, 2)
            )
            self.up.append(_two_convolutions(2 * own, own))
        self.head, self.bilinear = nn.Conv2d(width, 5, 1), bilinear

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up):
            x, skip = grow(x), skips.pop()
            if self.bilinear:
                x = F.interpolate(x, skip.shape[2:], mode="bilinear")
            else:
                x = F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = block(torch.cat([skip, x], 1))
        return self.head(x)


def _two_convolutions(inputs, outputs):
    layers = []
    for channels in (inputs, outputs):
        layers += [
            nn.Conv2d(channels, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(True),
        ]
    return nn.Sequential(*layers)


class ConformerLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
            )
            for _ in range(2)
        )
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.convolution = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(1),
            nn.Conv1d(width, width, 31, padding=15, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def forward(self, x):
        x = x + 0.5 * self.first(x)
        y = self.norms[0](x)
        x = x + self.attention(y, y, y, need_weights=False)[0]
        x = x + self.convolution(self.norms[1](x).transpose(1, 2)).transpose(1, 2)
        return self.norms[2](x + 0.5 * self.second(x))


def conformer(width=256, depth=4):
    """For `[B, frames, 80]`."""
    return nn.Sequential(nn.Linear(80, width), *(ConformerLayer(width) for _ in range(depth)))
