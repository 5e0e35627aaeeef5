"""Each fix that the collator prints is pasted, and must give the result of each sample alone."""

import re

import numpy as np
import pytest

import anybatch as ab
from tests.collate.faults import fault, fixes
from tests.support import need

torch = need("torch")
F = torch.nn.functional


@pytest.fixture(scope="module")
def language_model():
    transformers = need("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=300, n_embd=16, n_layer=1, n_head=2, pad_token_id=7, bos_token_id=1, eos_token_id=1
    )
    config.initializer_range = 1.0
    return transformers.GPT2LMHeadModel(config).eval()


def tokens(count, dtype=torch.int64):
    return torch.arange(250, 250 + count).to(dtype)


@pytest.mark.parametrize("with_mask", [True, False])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16])
def test_the_fix_for_tokens_gives_the_loss_of_each_sample_alone(language_model, with_mask, dtype):
    samples = [{"input_ids": tokens(n), "labels": tokens(n, dtype)} for n in (4, 9)]
    if with_mask:
        samples = [{**sample, "attention_mask": torch.ones_like(sample["input_ids"])} for sample in samples]
    batch = fixes(fault(samples, match="padding id"), PAD_ID=7, IGNORE_INDEX=-100)[0](samples)
    assert batch["attention_mask"].sum(1).tolist() == [4, 9]
    alone = [language_model(tokens(n)[None], labels=tokens(n)[None]).loss * (n - 1) for n in (4, 9)]
    torch.testing.assert_close(language_model(**batch).loss, sum(alone) / 11)


def test_the_fix_for_prompts_gives_the_continuation_of_each_alone(language_model):
    samples = [{"prompt_ids": tokens(n)} for n in (3, 9)]
    batch = fixes(fault(samples, match="continue"), PAD_ID=7)[0](samples)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    together = language_model.generate(
        batch["prompt_ids"], attention_mask=batch["prompt_ids_mask"], **options
    )
    for row, sample in zip(together, samples):
        alone = language_model.generate(sample["prompt_ids"][None], **options)
        assert row[-4:].tolist() == alone[0, -4:].tolist()


def test_the_fix_for_labels_follows_tokens_that_are_padded_on_the_left():
    samples = [{"input_ids": tokens(n), "labels": tokens(n)} for n in (1, 2)]
    collate = ab.Collate({"input_ids": ab.Pad(fill=7, side="left")})
    batch = fixes(fault(samples, collate, match="'labels'"), IGNORE_INDEX=-100)[0](samples)
    assert batch["input_ids"].tolist() == [[7, 250], [250, 251]]
    assert batch["labels"].tolist() == [[-100, 250], [250, 251]]


@pytest.mark.parametrize(("dtype", "ignored"), [(torch.uint8, 255), (torch.int64, -100)])
def test_the_fix_for_class_maps_gives_the_loss_of_each_sample_alone(dtype, ignored):
    torch.manual_seed(0)
    sizes = [(9, 12), (11, 8)]
    samples = [{"image": torch.rand(3, *size), "label": torch.randint(3, size).to(dtype)} for size in sizes]
    collate = ab.Collate({"image": ab.Pad(axes=(-2, -1), multiple_of=16)}, with_sizes=True)
    batch, _ = fixes(fault(samples, collate, match="'label'"), IGNORE_INDEX=ignored)[0](samples)
    together = F.cross_entropy(batch["image"], batch["label"].long(), ignore_index=ignored, reduction="sum")
    alone = [F.cross_entropy(s["image"][None], s["label"][None].long(), reduction="sum") for s in samples]
    torch.testing.assert_close(together, sum(alone))


def test_every_fix_for_rows_of_objects_gives_back_just_those_objects():
    samples = [{"image": torch.rand(3, 9, 9), "rows": torch.rand(n, 5)} for n in (1, 0, 3)]
    masked, filled, kept = (fix(samples) for fix in fixes(fault(samples, match="'rows'"), ROWS_FILL=-1))
    wanted = torch.cat([sample["rows"] for sample in samples])
    assert torch.equal(masked["rows"][masked["rows_mask"]], wanted)
    assert torch.equal(filled["rows"][filled["rows"][..., 0] >= 0], wanted)
    assert torch.equal(torch.cat(kept["rows"]), wanted)


@pytest.mark.parametrize(
    "odd", [{}, {"rows": None}, {"rows": torch.tensor([])}, {"rows": torch.ones(0, 5).half()}]
)
def test_a_fix_for_something_else_does_not_let_zeros_pass_for_objects(odd):
    samples = [
        {"image": torch.rand(3, 9, 9), "rows": torch.ones(2, 5)},
        {"image": torch.rand(3, 9, 9), **odd},
    ]
    batch = fixes(fault(samples, match="'rows'"))[0](samples)
    assert batch["rows_mask"].tolist() == [[True, True], [False, False]]


def test_the_fix_for_graphs_gives_the_messages_of_each_graph_alone():
    torch.manual_seed(0)
    graphs = []
    for nodes in (3, 6):
        edges = torch.randint(nodes, (2, 2 * nodes))
        graphs.append({"edge_attr": torch.rand(2 * nodes, 1), "x": torch.rand(nodes, 4), "edge_index": edges})

    def messages(graph):
        source, target = graph["edge_index"]
        return torch.zeros_like(graph["x"]).index_add(0, target, graph["x"][source] * graph["edge_attr"])

    batch = fixes(fault(graphs, match="shift_by"))[0](graphs)
    torch.testing.assert_close(messages(batch), torch.cat([messages(graph) for graph in graphs]))


@pytest.mark.parametrize(
    "key",
    ["label", "mask", "special_tokens_mask", "masks", "input_ids", "faces", "input_labels", "depth", "x"],
)
@pytest.mark.parametrize("dtype", ["uint8", "int64", "bool", "float32"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_no_fill_is_guessed(key, dtype, rank):
    samples = [{"video": np.ones((9, 3, 9, 9)), key: np.ones((n,) * rank, dtype)} for n in (8, 9)]
    message = fault(samples, match=f"'{key}'")
    assert not re.search(r"fill=(-?\d|True|False)", message)
    assert fixes(message)[-1](samples)[key][0] is samples[0][key]


@pytest.mark.parametrize("keys", [("image", "label"), (0, 1)])
def test_photographs_are_padded_with_black(keys):
    pairs = [(np.ones((n, n, 3), "uint8"), np.ones((n, n), "uint8")) for n in (8, 9)]
    samples = [dict(zip(keys, pair)) for pair in pairs]
    batch = fixes(fault(samples, match="fill"), IGNORE_INDEX=255, FILL_1=255)[0](samples)
    assert (batch[keys[0]][0, -1, -1, 0], batch[keys[1]][0, -1, -1]) == (0, 255)


@pytest.mark.parametrize("mode", ["I;16", "I;16B"])
def test_the_fix_for_a_16_bit_image_keeps_the_picture(mode):
    image = need("PIL.Image")
    ramp = np.linspace(0, 1, 96).reshape(8, 12)
    bits = (ramp * 65535).astype(">u2" if mode[-1] == "B" else "<u2").tobytes()
    deep, plain = image.frombytes(mode, (12, 8), bits), image.fromarray((ramp * 255).astype("uint8"))
    message = fault([{"image": plain}, {"image": deep}], match="modes")
    (line,) = [line for line in message.splitlines() if "fromarray" in line]
    scaled = eval(line, {"Image": image, "np": np, "image": deep})
    batch = ab.collate([{"image": plain}, {"image": scaled}])
    assert np.abs(batch["image"] / 255 - ramp).max() < 0.01


@pytest.mark.parametrize(
    ("key", "shape", "dtypes"),
    [
        ("image", (8, 8), ("uint8", "uint16")),
        ("x", (3, 8, 8), ("uint8", "float32")),
        ("x", (4000,), ("int16", "float32")),
    ],
)
def test_no_dtype_is_offered_that_would_mix_scales(key, shape, dtypes):
    assert "dtype=" not in fault([{key: np.ones(shape, dtype)} for dtype in dtypes], match="scale")


def test_labels_are_never_told_to_become_colours():
    image = need("PIL.Image")
    assert "convert(" not in fault(
        [{"label": image.new(mode, (9, 9))} for mode in "PL"], match="class numbers"
    )


def test_the_fix_for_graphs_shifts_indices_of_a_fixed_number_too():
    pairs = torch.tensor([[0, 1, 0], [1, 2, 2]])
    graphs = [
        {"x": torch.rand(n, 4), "edge_index": pairs.repeat(1, n), "edge_label_index": pairs} for n in (3, 4)
    ]
    batch = fixes(fault(graphs, match="shift_by"))[0](graphs)
    assert torch.equal(batch["edge_label_index"], torch.cat([pairs, pairs + 3], 1))


def test_classes_are_never_shifted_and_maps_are_no_photographs():
    classes = [{"x": np.ones((n, 4)), "label_idx": np.ones(n, int)} for n in (3, 4)]
    assert "shift_by" not in fault(classes, match="IGNORE_INDEX")
    assert "fill=0" not in fault([{"semantic_image": np.ones((n, n), "uint8")} for n in (8, 9)], match="fill")


def test_a_chain_of_fixes_never_ends_in_unmarked_rows():
    def samples(*rows):
        return [{"image": np.ones((3, 9, 9)), "rows": own} for own in rows]

    collate = fixes(fault(samples(np.ones((2, 5)), np.ones((2, 5), "float32")), match="dtype differs"))[0]
    ragged = samples(np.ones((1, 5)), np.ones((2, 5)))
    assert fixes(fault(ragged, collate, match="axis 0"))[0](ragged)["rows_mask"].sum() == 3


def test_the_fix_for_another_axis_keeps_the_multiples():
    samples = [np.ones((2, 3)), np.ones((3, 5))]
    collate = fixes(fault(samples, ab.Collate({"": ab.Pad(axes=1, multiple_of=8)}), match="axis 0"))[0]
    assert collate(samples).shape == (2, 3, 8)
