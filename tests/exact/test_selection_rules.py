"""Operations that pick or write elements by index, mask, order or coordinate never touch a sample's padding."""

import itertools

import pytest

from tests.exact.loop import assert_exact, draw, exact, pad, torch
from tests.support import need

F = torch.nn.functional
SHAPES = [(7, 3), (3, 5), (5, 4)]


def places(counts=(2, 6, 4)):
    """Indices into the first axis of `SHAPES`. None is 0, where padding would write, and some repeat."""
    generator = torch.Generator().manual_seed(2)
    return [torch.randint(1, shape[0], (n,), generator=generator) for shape, n in zip(SHAPES, counts)]


def rows_for(x, index):
    return x[:, index[0]].cos() + 2


def spread(x, index):
    return index[:, :, None].expand(-1, -1, x.shape[2])


WRITES = {
    "scatter": lambda x, i: ("scatter", 1, spread(x, i), rows_for(x, i)),
    "scatter a number": lambda x, i: ("scatter", 1, i[:, :, None], 2.5),
    "scatter a size": lambda x, i: ("scatter", 1, i[:, :, None], x.shape[1]),
    "scatter_add": lambda x, i: ("scatter_add", -2, spread(x, i), rows_for(x, i)),
    "index_add": lambda x, i: ("index_add", 1, i[0], rows_for(x, i)),
    "index_copy": lambda x, i: ("index_copy", 1, i[0].int().long(), rows_for(x, i)),
    "index_copy by shared indices": lambda x, i: ("index_copy", 2, torch.tensor([2, 0]), x[..., :2] * 2),
    "index_fill": lambda x, i: ("index_fill", 1, -i[0], 2.5),
    "index_fill with a tensor": lambda x, i: ("index_fill", 1, i[0], x.sum()),
    "index_put": lambda x, i: ("index_put", (i * 0, -i), rows_for(x, i)),
    "index_put adding": lambda x, i: ("index_put", (i * 0, i, i % 3), x.sum(), True),
    "index_put by a mask": lambda x, i: ("index_put", (x > 0,), x[x > 0] * 2, True),
    "masked_scatter": lambda x, i: ("masked_scatter", x > 0, x.transpose(1, 2) * 2),
    "masked_scatter of rows": lambda x, i: ("masked_scatter", x[..., :1] > 0, x.flatten() * 2),
}


@pytest.mark.parametrize("name", WRITES)
def test_the_padding_of_an_index_writes_nothing(name):
    def model(x, index):
        method, *arguments = WRITES[name](x, index)
        target = x * 1
        getattr(target, f"{method}_")(*arguments)
        return getattr(x, method)(*arguments), target

    assert_exact(model, draw(SHAPES), places(), extra=1)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_scatter_reduce_counts_real_elements_only(reduce):
    def model(x, i):
        arguments = 1, spread(x, i), rows_for(x, i) - 2, reduce
        return x.scatter_reduce(*arguments), x.scatter_reduce(*arguments, include_self=False)

    assert_exact(model, draw(SHAPES), places())


def test_samples_may_write_into_a_tensor_that_they_all_start_from():
    def model(x, i):
        totals = torch.zeros(8)
        totals.index_add_(0, i[0], x[0, i[0], 0], alpha=2)
        return totals, torch.ones(8).scatter(0, i[0], x[0, i[0], 1])

    assert_exact(model, draw(SHAPES), places())


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.scatter(1, i[:, :, None], 1.0),
        lambda x, i: x.index_fill(1, i[0], 1.0),
        lambda x, i: x.index_put((i * 0, i), x.sum()),
        lambda x, i: x.masked_scatter(x[:, :1] < 99, i.repeat(1, 2).float()),
    ],
)
def test_an_index_that_only_a_batch_mate_could_use_raises(write):
    indices = [torch.tensor(i) for i in ([0, 1, 2], [3, 1], [0, 1, 2, 0])]
    batches, sizes = zip(pad(draw(SHAPES)), pad(indices))
    with pytest.raises(Exception, match=r"out of bounds|out of range|Number of elements"):
        exact(write)(*batches, sizes).tolist()


ALL = slice(None)
ASSIGNMENTS = {
    "rows": lambda x, i: ((ALL, i[0]), rows_for(x, i)),
    "a number": lambda x, i: ((0, i[0]), 4),
    "a size": lambda x, i: ((0, -i[0], 1), x.shape[1]),
    "a list": lambda x, i: ((..., [2, 0]), x[..., :2] * 2),
    "within a slice": lambda x, i: ((ALL, i[0], slice(1, None)), rows_for(x, i)[..., 1:]),
    "pairs": lambda x, i: ((ALL, i[0], i[0] % 3), rows_for(x, i)[..., 0]),
    "indices apart": lambda x, i: ((torch.tensor([0]), ALL, torch.tensor([2, 0])), x[0, :, :2].T * 2),
    "one index a sample": lambda x, i: ((ALL, i[0, 0]), x[:, 0] * 2),
    "extra axes": lambda x, i: ((0, i[0]), rows_for(x, i)[None]),
    "a mask and a number": lambda x, i: (x > 0, -1.5),
    "a mask and a row": lambda x, i: (x[..., 0] > 0, x[0, 0] * 2),
    "a mask of columns": lambda x, i: ((..., x[0, 0] > 0), x.sum()),
    "a mask and its values": lambda x, i: (x > 0, x[x > 0].flip(0)),
    "a mask and an integer": lambda x, i: ((0, x[0, :, 0] > 0, 1), x[0, x[0, :, 0] > 0, 2]),
}


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_assignment_through_tensors_writes_each_samples_own_places(name):
    def model(x, i):
        index, value = ASSIGNMENTS[name](x, i)
        target = x * 1
        view = target[0]
        target[index] = value
        return target, view

    assert_exact(model, draw(SHAPES), places(), extra=1)


SELECTIONS = {
    "nonzero": lambda x: (x.relu().nonzero(), torch.nonzero(x > 0, as_tuple=True)),
    "where": lambda x: torch.where(x[0] < 0.3),
    "masked_select": lambda x: x.masked_select(x[..., :1] > 0).softmax(0),
    "elements": lambda x: x[x < 0.3].mean(),
    "rows": lambda x: x[x[..., 0] > 0],
    "columns": lambda x: x[..., x[0, 0] > 0],
    "none in some samples": lambda x: (x[x > 2.2] * 2, (x > 2.2).nonzero()),
    "bincount": lambda x: torch.bincount((x.flatten() * 3).abs().long()),
    "weighted bincount": lambda x: (x[0, 0] > 0).int().bincount(x[0, 1].detach(), minlength=4),
    "histc": lambda x: torch.histc(x.detach(), 5, -1, 1),
    "histc of whole numbers": lambda x: torch.histc((x.detach() * 3).round(), 7, 0, 6),
    "histc over its own range": lambda x: (torch.histc(x.detach() + 5, 4), torch.histc(x.detach() * 0, 3)),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selecting_and_counting_by_value_skips_the_padding(name):
    assert_exact(SELECTIONS[name], draw(SHAPES), extra=1)


def awkward():
    """Ties, infinities and NaN, which no fill for the padding sorts after."""
    inf, nan = torch.inf, torch.nan
    rows = [[1, inf, -inf, 1, nan, 0, -inf, 0], [-inf, -inf, -inf], [nan, inf, 0, inf, nan]]
    return [torch.tensor([row, row[::-1]]) for row in rows]


@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable_and_never_picks_padding(descending):
    def model(x):
        order = x.argsort(dim=-1, descending=descending, stable=True)
        return order, [x.sort(dim=dim, descending=descending, stable=True) for dim in range(3)]

    assert_exact(model, draw(SHAPES), extra=1)
    assert_exact(model, awkward(), grad=False)
    assert_exact(model, [x > 0 for x in draw(SHAPES)])


@pytest.mark.parametrize("largest", [False, True])
def test_topk_picks_what_each_sample_would_pick_alone(largest):
    def model(x):
        half = x.topk(x.shape[2] // 2, largest=largest)
        return half, x.topk(3, -1, largest, sorted=False), torch.topk(x, k=1, dim=1, largest=largest)

    assert_exact(model, draw(SHAPES), extra=1)
    assert_exact(model, awkward(), grad=False)


def test_topk_is_one_batched_sort_when_compiled():
    class Largest(torch.nn.Module):
        def forward(self, x):
            return x.topk(x.shape[2] // 2).values

    model, graphs = Largest(), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    assert_exact(model, awkward(), fast=exact(torch.compile(model, backend=backend), strict=True), grad=False)
    assert any("argsort" in code for code in graphs)


@pytest.mark.parametrize(
    ("mode", "axes"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)]
)
def test_grid_sample_sees_each_samples_own_borders(mode, axes):
    def model(x, grid):
        settings = itertools.product(["zeros", "border", "reflection"], [False, True])
        return [F.grid_sample(x, grid, mode, outside, corners) for outside, corners in settings]

    extents = [(4, 7, 2), (6, 1, 3), (3, 5, 4)]
    grids = draw([(*extent[::-1][:axes], axes) for extent in extents], seed=1)
    assert_exact(model, draw([(2, *extent[:axes]) for extent in extents]), grids, extra=1)
    assert_exact(model, draw([(2, *extents[0][:axes])] * 3), grids)


@pytest.mark.parametrize("align_corners", [False, True])
def test_a_grid_on_the_pixels_themselves_has_the_gradient_that_it_has_alone(align_corners):
    images = draw([(2, 8, 4), (2, 4, 16)] if not align_corners else [(2, 9, 5), (2, 3, 17)])
    grids = [F.affine_grid(torch.eye(2, 3)[None], [1, *x.shape], align_corners)[0] for x in images]
    grids = [(grid * 64).round() / 64 for grid in grids]
    assert_exact(lambda x, grid: F.grid_sample(x, grid, "bilinear", "border", align_corners), images, grids)


TINY = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}
MIXTURES = {
    "mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 8,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
}


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        output = self.model(tokens, labels=tokens)
        return output.logits, output.loss


def mixture(name, **options):
    transformers = need("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **TINY, **MIXTURES[name])
    return WithLoss(transformers.AutoModelForCausalLM.from_config(config, **options)).eval()


def tokens():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(50, (n,), generator=generator) for n in (7, 2, 5)]


@pytest.mark.parametrize("name", MIXTURES)
def test_mixtures_of_experts_run_batched(name):
    model = mixture(name)
    # Up to torch 2.10, Transformers reads the address of the tokens on a CPU, which needs a real tensor.
    fast = assert_exact(model, tokens(), strict=torch.__version__ >= "2.11")
    assert_exact(model, tokens(), fast=fast, grad=False)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_other_implementations_of_experts_are_right(implementation):
    model = mixture("mixtral", experts_implementation=implementation)
    assert_exact(model, tokens(), strict=implementation != "eager")


def test_experts_that_python_picks_by_name_are_right():
    transformers = need("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 2}
    config = transformers.SwitchTransformersConfig(
        **sizes, num_sparse_encoder_layers=1, num_experts=3, expert_capacity=2
    )
    encoder = transformers.SwitchTransformersEncoderModel(config).eval()
    assert_exact(encoder, tokens(), strict=False)


REJECTED = {
    "a source that does not fit": lambda x: x[..., :1].index_copy(1, torch.arange(x.shape[1]), x),
    "an index into nothing": lambda x: x[:, :0, :0].index_select(2, torch.tensor([0])),
}


@pytest.mark.parametrize("name", REJECTED)
def test_what_pytorch_rejects_is_rejected_though_vmap_would_take_it(name):
    with pytest.raises(RuntimeError, match="as it would alone"):
        exact(REJECTED[name])(*pad(draw([(4, 2), (4, 2)])))
