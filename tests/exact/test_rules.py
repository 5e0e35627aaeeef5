"""Each rule against the loop, on sizes that Hypothesis draws. `strict` shows that the rule itself ran."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.exact.loop import assert_exact, disturb, draw, exact, torch

nn, F = torch.nn, torch.nn.functional
torch.manual_seed(0)
TABLE = torch.randn(40, 4)


def assign(x, index, value):
    y = x * 1
    y[index] = value
    return y


def bump_view(x):
    y = x * 1
    y[:, 1:3, 1:] += 2
    return y


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), **options)


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def codes(x, count):
    return (x[:, 0].detach().abs() * 997).long() % count


# Each takes [1, 4, h, w] with h and w from 5 to 14.
IMAGES = {
    "broadcast": lambda x: x * x[:, :1] + x[:, :, :1] - x[0, 0, 0] * TABLE[0].view(4, 1, 1),
    "sizes as operands": lambda x: (x / x.shape[2] + x.shape[3] ** 0.5, x.shape[2] - x, x > x.shape[3] / 9),
    "0-d promotion": lambda x: (
        x.double().sum() * x,
        x.long() * x.amax(),
        x.long() + x.shape[2],
        x.long() / x.size(2),
    ),
    "reflected operators": lambda x: (
        2 / (x.abs() + 1),
        2**x,
        1 - x,
        70 // (codes(x, 9) + 1),
        70 % (codes(x, 9) + 1),
        codes(x, 70).div_(codes(x, 9) + 1, rounding_mode="trunc"),
    ),
    "in place": lambda x: x.abs().add_(x.shape[2]).div_(x.abs() + 1).mul_(x.mean()).abs_().sqrt_() * 1,
    "where": lambda x: (
        torch.where(x > 0, x, -1.0),
        x.masked_fill(x[:, :1] > 0, 3),
        x.where(x < 0, x.mean()),
    ),
    "clamp to size": lambda x: (x * 9).clamp(0, x.shape[2]),
    "convert": lambda x: (
        x.double(),
        x.to(torch.int32),
        TABLE.type_as(x) * x.mean(),
        TABLE.to(x.double()).sum() + x,
    ),
    "memory format": lambda x: (
        x.contiguous(memory_format=torch.channels_last).transpose(1, 3).contiguous().clone()
    ),
    "detach": lambda x: x.detach() * x + x.data,
    "dropout off": lambda x: F.dropout2d(F.dropout(x, 0.5, False), 0.5, False),
    "prelu": nn.PReLU(4),
    "triangles": lambda x: x.triu(1) + x.tril(-2),
    "complex": lambda x: torch.view_as_real(
        torch.view_as_complex(x.movedim(1, -1).unflatten(-1, (2, 2)).contiguous()) * 1j
    ),
    "create": lambda x: (torch.ones(x.shape[2:]), x.new_full((2, x.shape[3]), 3), torch.zeros_like(x) + x),
    "arange": lambda x: (
        torch.arange(x.shape[2]),
        torch.arange(x.shape[3], 0, -2),
        torch.arange(0, x.shape[2], 0.5),
    ),
    "linspace": lambda x: (
        torch.linspace(-1, 1, x.shape[3]) * x + torch.linspace(0, x.shape[2], 4)[:, None, None]
    ),
    "tensor of sizes": lambda x: (torch.tensor([x.shape[2], 3, x.shape[3]]), x.new_tensor(x.shape[2:])),
    "meshgrid": lambda x: [torch.meshgrid(x[0, 0, 0], x[0, 0, :, 0], indexing=how) for how in ("ij", "xy")],
    "permute": lambda x: (
        x.permute(3, 0, 2, 1),
        x.transpose(0, 2),
        x[0, 0].T,
        x.mT,
        x.movedim(1, -1),
        x[0, 0].t(),
    ),
    "squeeze": lambda x: (
        x.squeeze(),
        x.unsqueeze(0).squeeze(1),
        x.unsqueeze(-1),
        x.mean(2, True).squeeze(2),
    ),
    "expand": lambda x: (x[:, :1].expand_as(x), TABLE[0].expand(x.shape[2], 4), x.expand(3, -1, -1, -1)),
    "broadcast_tensors": lambda x: torch.broadcast_tensors(x[0, 0, :, :1], x[0, 0, :1]),
    "unfold": lambda x: x.unfold(2, 3, 2).unfold(3, 2, 1),
    "flatten": lambda x: (
        x.flatten(2),
        x.flatten(1, 2),
        x.flatten(),
        x.permute(0, 2, 3, 1).reshape(1, -1, 2),
    ),
    "flatten and back": lambda x: tokens(x).cumsum(1).transpose(1, 2).view(1, 4, *x.shape[2:]),
    "reshape across": lambda x: (
        x.reshape(x.shape[3], 2, x.shape[2], 2),
        x.view(-1, x.shape[3]),
        x.view_as(x.mT),
    ),
    "split a ragged axis": lambda x: x[..., : x.shape[3] // 2 * 2].unflatten(3, (-1, 2)),
    "repeat": lambda x: (x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 3), TABLE[:1].repeat(x.shape[2], 1)),
    "pixel shuffle": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x.repeat(1, 1, 2, 2), 2)),
    "channel shuffle": nn.ChannelShuffle(2),
    "slices": lambda x: (
        x[..., 1:],
        x[..., :-2],
        x[:, 1:3, 1::2, -3:],
        x[..., x.shape[3] // 2 :],
        x[..., :7],
    ),
    "integers": lambda x: (x[0], x[:, -1], x[..., -1], x[:, None, 2, -2, None], x[..., x.shape[3] // 2]),
    "slice a table": lambda x: TABLE[: x.shape[2]] + TABLE[x.shape[3]] + TABLE[-x.shape[2] :],
    "narrow and select": lambda x: (x.narrow(2, 1, x.shape[2] - 3), x.select(3, -2), x.narrow(3, -2, 2)),
    "index": lambda x: (
        x[:, [2, 0]],
        x[..., torch.tensor([-1, 0])],
        TABLE[codes(x, 40)],
        x[:, :, codes(x, 5)[0, 0]],
    ),
    "two indices": lambda x: x[torch.arange(1), x.mean((2, 3)).argmax(1)],
    "gather": lambda x: (x.gather(3, codes(x, 5)[:, None]), x.index_select(2, codes(x, 5)[0, 0])),
    "embedding": lambda x: (F.embedding(codes(x, 40), TABLE), F.one_hot(codes(x, 6), 6)),
    "assign a number": lambda x: (
        assign(x, (..., -1), 5),
        assign(x, (0, 1, slice(2, -1)), 0),
        assign(x, x > 1, 2),
    ),
    "assign a tensor": lambda x: (
        assign(x, (..., slice(-1)), x[..., 1:]),
        assign(x, (..., slice(-3, None)), x[..., :3]),
    ),
    "assign with steps": lambda x: assign(x, (..., slice(1, None, 2)), x[:, :1, :, 1::2] * 2),
    "write to a view": bump_view,
    "flip and roll": lambda x: (
        x.flip(1, 3),
        torch.flip(x, [2, 3]),
        x.roll((1, -2, x.shape[3] // 2), (1, 2, 3)),
    ),
    "cat": lambda x: [torch.cat([x, x * 2, x], dim) for dim in range(4)],
    "cat with fixed": lambda x: torch.cat([x[..., :2], x, TABLE[0].expand(1, 4, x.shape[2], 4)], 3),
    "stack": lambda x: (torch.stack([x, -x]), torch.stack([x, -x], -1)),
    "split": lambda x: (
        x.chunk(2, 1),
        x.split([1, 3], 1),
        x.unbind(1),
        x.chunk(2, 3),
        x.split([2, x.size(2) - 2], 2),
    ),
    "diff": lambda x: (x.diff(), torch.diff(x, dim=2, prepend=x[:, :, -1:])),
    "glu": nn.GLU(1),
    "pad": lambda x: (F.pad(x, (1, 2, 0, 3), value=2), F.pad(x, (-1, 2, 1, -2, 1, 0))),
    "pad by size": lambda x: F.pad(x, (x.shape[3] // 2, -x.shape[3] % 4, 0, x.shape[3])),
    **{f"pad {m}": lambda x, m=m: F.pad(x, (1, 4, 3, 0), m) for m in ("reflect", "replicate", "circular")},
    "sum": lambda x: (
        x.sum(),
        x.sum((1, 3), keepdim=True),
        x.sum(axis=2),
        (x > 0).sum(3),
        x.prod(2),
        x.nansum(3),
    ),
    "mean": lambda x: (x.mean(), x.mean((2, 3)), x.mean(1), x.mean(-1, True, dtype=torch.float64)),
    "any and all": lambda x: ((x > 1).any(2), (x > -1).all(3), (x > 0).any(), (x > 0).count_nonzero(2)),
    "extrema": lambda x: (x.max(), (x - 9).amax((2, 3)), *(x + 9).min(2), x.argmax(3), torch.max(x, x * 2)),
    "variance": lambda x: (x.var(), x.std((2, 3)), x.var(1, False), *torch.var_mean(x + 50, 3, keepdim=True)),
    "norms": lambda x: (x.norm(), x.norm(1, 2), F.normalize(x, dim=3), torch.linalg.norm(x, dim=(2, 3))),
    "cosine": lambda x: F.cosine_similarity(x, x[:, :1].cos(), 3),
    "softmax": lambda x: (
        x.softmax(1),
        F.softmax(x, 3),
        x.log_softmax(2),
        x.logsumexp((2, 3)),
        x.logsumexp(3),
    ),
    "scans": lambda x: (x.cumsum(2), x.cumprod(3), x.logcumsumexp(3), *x.cummax(2)),
    "sort channels": lambda x: (*x.sort(1), *x.topk(2, 1), x.argsort(dim=1, descending=True)),
    "fft of channels": lambda x: (torch.fft.rfft(x, dim=1), torch.fft.fft(x, dim=1)),
    "layer norm": lambda x: (
        F.layer_norm(x, x.shape[1:]),
        F.layer_norm(x.movedim(1, 3), [4], TABLE[0], TABLE[1]),
    ),
    "rms norm": lambda x: (F.rms_norm(x, x.shape[2:]), F.rms_norm(x.movedim(1, 3), [4], TABLE[0])),
    "group norm": nn.GroupNorm(2, 4),
    "group norm of folded rows": lambda x: F.group_norm(x[0].movedim(1, 0), 2, TABLE[0]),
    "instance norm": nn.InstanceNorm2d(4, affine=True),
    "instance norm, tracked": nn.InstanceNorm2d(4, track_running_stats=True).eval(),
    "batch norm": nn.BatchNorm2d(4).eval(),
    "batch norm, untracked": nn.BatchNorm2d(4, track_running_stats=False).eval(),
    "local response norm": nn.LocalResponseNorm(3),
    "power pool": lambda x: F.lp_pool2d(x, 2, 2),
    "global pools": lambda x: (F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, x.size()[2:])),
    "pool to a ragged size": lambda x: F.adaptive_avg_pool2d(x, (x.shape[2] // 2, None)),
    "resize to own size": lambda x: F.interpolate(
        x.mean((2, 3), True) + x[..., :2, :3], x.shape[2:], mode="bilinear"
    ),
    "transposed to a size": lambda x: UP(x[..., ::2, ::2], output_size=x.shape[2:]),
    "unbatched": lambda x: F.max_pool2d(F.conv2d(x[0], TABLE[:36].view(4, 4, 3, 3), padding=1), 3, 2, 1),
    "linear": nn.Sequential(nn.AdaptiveAvgPool2d((None, 3)), nn.Linear(3, 5)),
    "matmul": lambda x: (
        x @ x.mT,
        x.mT @ x[0, 0],
        x.movedim(1, 3) @ TABLE.T,
        x @ x[0, 0, 0],
        x[0, 0, :, 0] @ x,
    ),
    "bmm": lambda x: (
        torch.baddbmm(x[0] * 2, x[0] @ x[0].mT, x[0], beta=0.5, alpha=2),
        x[0, 0, 0].outer(TABLE[0]),
    ),
    "einsum": lambda x: (torch.einsum("bchw,bdhw->bcd", x, x), torch.einsum("...chw,oc", x, TABLE)),
    "attention": lambda x: (attend(tokens(x)), attend(tokens(x)[:, None], is_causal=True)),
    "masked attention": lambda x: (
        attend(y := tokens(x), attn_mask=y @ y.mT > 0) + attend(y, attn_mask=y[..., :1].mT)
    ),
    "cross attention": lambda x: F.scaled_dot_product_attention(
        tokens(x), x[..., 0].mT, x[..., 1].mT, is_causal=True
    ),
    "vmapped": lambda x: torch.linalg.inv(x.flatten(2) @ tokens(x) + torch.eye(4)),
    "keywords of elements": lambda x: (
        torch.div(input=x, other=x.abs() + 1, rounding_mode="floor"),
        torch.where(condition=x > 0, input=x, other=x.mean()),
        x.masked_fill(mask=x > 0, value=2),
        torch.clamp(input=x, min=0),
        torch.add(other=x * 2, input=x, alpha=3),
        torch.triu(input=x, diagonal=1),
    ),
    "keywords of shapes": lambda x: (
        torch.permute(input=x, dims=(0, 2, 3, 1)),
        x.swapaxes(axis0=1, axis1=3),
        x.reshape(shape=(1, -1)),
        x.expand(size=(2, -1, -1, -1)),
        x.repeat(repeats=(1, 2, 1, 1)),
        torch.tile(x, dims=(2,)),
        x.flatten(start_dim=1, end_dim=2),
        x.unflatten(dim=1, sizes=(2, 2)),
        x.repeat_interleave(repeats=2, dim=2, output_size=2 * x.shape[2]),
    ),
    "keywords of pieces": lambda x: (
        torch.cat(tensors=[x, x], axis=-1),
        torch.stack(tensors=[x, x], dim=2),
        x.chunk(chunks=2, dim=1),
        torch.split(x, split_size_or_sections=2, dim=1),
        x.split_with_sizes(split_sizes=[1, 3], dim=1),
        x.narrow(dim=3, start=1, length=2),
        torch.gather(input=x, dim=1, index=codes(x, 4)[:, None], sparse_grad=False),
        F.pad(input=x, pad=(1, 1), mode="constant", value=1.5),
        x.roll(shifts=1, dims=2),
    ),
    "keywords of new tensors": lambda x: (
        torch.zeros(size=x.shape, dtype=torch.int32, device=x.device, requires_grad=False),
        torch.full(size=x.shape[2:], fill_value=2.5),
        torch.full_like(x, fill_value=3),
        x.new_ones(size=(x.shape[0], x.shape[3])),
        torch.arange(start=2, end=x.shape[2], step=2, dtype=torch.float32),
        torch.linspace(start=0, end=1, steps=x.shape[2]),
        x.new(x.shape[0], x.shape[3]).fill_(2),
    ),
    "forms of to": lambda x: (
        x.type(torch.float64),
        x.type(torch.LongTensor),
        x.type("torch.DoubleTensor"),
        x.to("cpu", torch.float64, non_blocking=True),
        x.to(dtype=torch.float64, device=x.device),
        x.to(copy=True),
        x.to(memory_format=torch.channels_last),
        x[0].contiguous(),
        torch.as_tensor(x, dtype=torch.float64),
    ),
    "stretch to the batch": lambda x: (
        torch.cat([TABLE[None, :2].expand(x.shape[0], -1, -1), tokens(x)], 1),
        TABLE[None].repeat(x.shape[0], 1, 1) * x.mean(),
        TABLE.repeat(x.shape[0], 2, 1),
    ),
    "cat with a placeholder": lambda x: (
        torch.cat([torch.tensor([]), x], -2),
        torch.cat([x, torch.tensor([], dtype=torch.float64)], 1),
        torch.cat([x[..., :0], x, x[..., :0], x], 3),
    ),
    "stacks": lambda x: [
        join([piece, piece * 2])
        for join in (torch.hstack, torch.vstack, torch.dstack, torch.column_stack)
        for piece in (x.mean(), x[0, 0, 0], x[0, 0], x)
    ],
    "tensor_split": lambda x: (x.tensor_split(3, 1), x.tensor_split(3, 3), x.tensor_split([1, 3], 2)),
    "broadcast indices": lambda x: (
        x[:, :, codes(x, 5)[0, :, :1], codes(x, 5)[0, :1]],
        x[:, torch.tensor([[0], [3]]), :, codes(x, 5)[0, 0]],
        x[torch.arange(x.shape[0])[:, None], :, -codes(x, 5)[:, 0].int()],
        TABLE[codes(x, 40), codes(x, 4)],
    ),
    "indices among integers": lambda x: (
        x[0, :, codes(x, 5)[0, 0]],
        x[:, [0, 2], -1, [1, -1]],
        x[0, [0, 2], None, [1, -1]],
        x[:, :, codes(x, 5).amax(), [0, x.shape[3] - 1]],
        x[:, codes(x, 4).amax(), :, (1, 2)],
    ),
    "slices between tensors": lambda x: (
        x[..., : codes(x, 4)[0, 0, 0] + 1],
        torch.arange(codes(x, 4)[0, 0, 0] + 1),
    ),
    "tensors as lengths": lambda x: (
        x.view(4, count := torch.div(x.shape[2] * 2, 2, rounding_mode="trunc"), -1),
        x.new_zeros((2, count)),
        F.pad(x[0], (torch.tensor(1), count % 3), "reflect"),
        x.narrow(3, count % 3, 2),
    ),
    "integers by a float step": lambda x: torch.arange(x.shape[2], -x.shape[3], -1.0, dtype=torch.int64),
    "take_along_dim": lambda x: (
        x.take_along_dim(codes(x, 5)[:, None], 3),
        torch.take_along_dim(x[:, :1], codes(x, 5)[:, None].expand(-1, 3, -1, -1), dim=2),
        torch.take_along_dim(x, codes(x, 90)),
    ),
    "diagonal": lambda x: (x.diagonal(0, 2, 3), x.diagonal(2, -1, -2), torch.diagonal(x, -1, 1, 3)),
    "full of a value": lambda x: (
        torch.full(x.shape[2:], x.shape[3]),
        torch.full((2,), x.shape[3] / 3),
        torch.full_like(x, x.detach().mean()),
        x.new_full(x.shape[3:], TABLE[0, 0]),
        x.clone().fill_(x.shape[2]),
        x.clone().fill_(x.mean()),
    ),
    "masked_fill with a value": lambda x: (
        x.masked_fill(x > 0, x.amin()),
        x.masked_fill(x[0, 0] > 0, x.shape[2]),
        x.long().masked_fill_(x > 0, x.detach().amax()),
    ),
    "clamp to a value": lambda x: (x.clamp(0, x.detach().std()), (x * 9).clamp_(max=x.shape[2])),
    "eye": lambda x: (torch.eye(x.shape[2]), torch.eye(x.shape[2], x.shape[3], dtype=torch.bool)),
    "triangles from a size": lambda x: (
        x.triu(x.shape[3] - x.shape[2]),
        (x > 0).tril(diagonal=x.shape[2] // 2),
        (x * 1).triu_(1),
    ),
    "tables": lambda x: (
        torch.isin(codes(x, 9), torch.tensor([0, 3])),
        torch.isin(codes(x, 9), 2, invert=True),
        torch.bucketize(x.mT.contiguous(), torch.tensor([-1.0, 0.0, 1.0]), right=True),
    ),
    "assign sizes": lambda x: (
        assign(x, (..., 0), x.shape[2]),
        assign(x, (..., slice(x.shape[3] // 2, None)), x.shape[2] / 2),
        assign(x, (..., x.shape[3] - 2), x.mean()),
        assign(x, x > 0, x.shape[2]),
        assign(x, (0, 1), x[:, 2]),
        assign(x, (..., slice(7)), 0),
    ),
    "tensor of values": lambda x: torch.tensor([[x.detach().mean(), 2], [x.shape[2], 0.5]]),
    "flat roll": lambda x: (x.roll(3), x.fliplr(), x[0, 0].flipud()),
    "pad integers with a float": lambda x: F.pad(codes(x, 9), (1, 2), value=-100.0),
    "in place with itself": lambda x: (y := x.detach().abs() + 1).div_(y).add_(y).pow_(y),
    "0-d operands only": lambda x: (x.mean() + TABLE[0, 0].double(), x.mean().t().squeeze(0)),
}
UP = nn.ConvTranspose2d(4, 2, 3, 2, 1)


def shapes(count, low, high):
    sample = st.tuples(st.just(4), *[st.integers(low, high)] * count)
    return st.lists(sample, min_size=2, max_size=4, unique=True)


@pytest.mark.parametrize("name", IMAGES)
def test_rule_matches_the_loop(name):
    model = IMAGES[name]
    model = disturb(model) if isinstance(model, nn.Module) else model
    fast = exact(model, strict=True)

    @settings(max_examples=6)
    @given(shapes(2, 5, 14), st.integers(0, 3), st.booleans())
    def law(sizes, extra, grad):
        assert_exact(model, draw(sizes), fast=fast, extra=extra, grad=grad)

    law()
