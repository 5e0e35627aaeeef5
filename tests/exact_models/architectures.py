"""Models written as their users write them, with no thought of padding."""

import math
from itertools import pairwise

from tests.exact.loop import torch

nn, F = torch.nn, torch.nn.functional


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


class UNet(nn.Module):
    def __init__(self, widths=(8, 16, 32)):
        super().__init__()
        self.stem, self.head = block(3, widths[0]), nn.Conv2d(widths[0], 2, 1)
        self.down = nn.ModuleList(block(a, b) for a, b in pairwise(widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairwise(widths))
        self.up = nn.ModuleList(block(2 * a, a) for a in widths[:-1])

    def forward(self, x):
        skips, x = [], self.stem(x)
        for down in self.down:
            skips.append(x)
            x = down(F.max_pool2d(x, 2))
        for grow, up in zip(self.grow[::-1], self.up[::-1]):
            x, skip = grow(x), skips.pop()
            rows, columns = skip.size(2) - x.size(2), skip.size(3) - x.size(3)
            x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
            x = up(torch.cat([skip, x], dim=1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(12, 3)
        self.lstm = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        states, (last, _) = self.lstm(self.embed(tokens))
        return self.head(states), self.head(states[:, -1]), self.head(torch.cat([last[-2], last[-1]], dim=1))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.core = nn.Embedding(50, 16), nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
        self.register_buffer("positions", torch.randn(1, 100, 16))

    def forward(self, source, target):
        source, target = (
            self.embed(x) * math.sqrt(16) + self.positions[:, : x.size(1)] for x in (source, target)
        )
        return self.core(source, target, tgt_mask=self.core.generate_square_subsequent_mask(target.size(1)))


class ConformerBlock(nn.Module):
    """Time first, with half-step feed-forward layers around attention and a convolution."""

    def __init__(self, width, norm):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 32), nn.SiLU(), nn.Dropout(), nn.Linear(32, width)
            )
            for _ in range(2)
        )
        self.norms, self.attention = (
            nn.ModuleList(nn.LayerNorm(width) for _ in range(3)),
            nn.MultiheadAttention(width, 2),
        )
        depthwise = nn.Conv1d(width, width, 15, padding=7, groups=width)
        self.conv = nn.Sequential(nn.Conv1d(width, 2 * width, 1), nn.GLU(1), depthwise, norm, nn.SiLU())

    def forward(self, x, key_padding_mask):
        x = x + 0.5 * self.first(x)
        y = self.norms[0](x)
        x = x + self.attention(y, y, y, key_padding_mask=key_padding_mask, need_weights=False)[0]
        x = x + self.conv(self.norms[1](x).permute(1, 2, 0)).permute(2, 0, 1)
        return self.norms[2](x + 0.5 * self.second(x))


class Conformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            ConformerBlock(16, norm) for norm in (nn.BatchNorm1d(16), nn.GroupNorm(1, 16))
        )

    def forward(self, x, lengths):
        mask, x = padding_mask(lengths), x.transpose(0, 1)
        for layer in self.blocks:
            x = layer(x, mask)
        return x.transpose(0, 1), lengths


def padding_mask(lengths):
    longest = int(torch.max(lengths).item())
    return torch.arange(longest, dtype=lengths.dtype).expand(lengths.shape[0], longest) >= lengths.unsqueeze(
        1
    )
