"""The doctor's loader call is pasted, and must give what each sample gives alone."""

import numpy as np
import pytest

import anybatch as ab
from tests.support import need

torch = need("torch")
F = torch.nn.functional


def pasted(dataset, **options):
    """The doctor's report, and the one batch of its loader."""
    report = ab.doctor(dataset, batch_size=len(dataset), **options)
    scope = {"dataset": dataset}
    exec(report.loader.replace(", shuffle=True", "").replace(", bucket=True", ""), scope)
    (batch,) = scope["loader"]
    return report, batch


@pytest.mark.parametrize("shape", [lambda n: (n,), lambda n: (1, n), lambda n: (n, n)], ids=["L", "1L", "LL"])
def test_an_attention_mask_beside_an_image_is_filled_with_zero(shape):
    dataset = [
        {
            "image": torch.rand(3, 9, 9),
            "input_ids": torch.ones(n).long(),
            "attention_mask": torch.ones(shape(n)).long(),
        }
        for n in (9, 12, 10)
    ]
    _, batch = pasted(dataset)
    assert batch["attention_mask"].sum() == sum(sample["attention_mask"].sum() for sample in dataset)


def test_tokens_get_the_mask_that_a_model_takes():
    report, batch = pasted([{"input_ids": [5] * n, "labels": [5] * n} for n in (1, 3)])
    assert batch.keys() == {"input_ids", "labels", "attention_mask"}
    assert batch["attention_mask"].sum(1).tolist() == (batch["labels"] != -100).sum(1).tolist() == [1, 3]
    assert "padding id" in report.loader


@pytest.mark.parametrize(("classes", "ignored"), [(5, 255), (400, -100)])
def test_a_class_map_is_filled_with_no_real_class(classes, ignored):
    dataset = []
    for height in (9, 12, 16):
        label = torch.full((height, 16), classes - 1)
        label[:4] = min(255, classes - 2)
        dataset.append({"image": torch.rand(3, height, 16), "label": label})
    report, batch = pasted(dataset)
    assert f"ignore_index={ignored}" in report.loader
    assert (batch["label"] != ignored).sum() == sum(sample["label"].numel() for sample in dataset)


def test_a_map_of_zeros_and_ones_can_be_weighed_in_a_loss_with_no_ignore_index():
    torch.manual_seed(0)
    dataset = [(torch.rand(1, n, 16), (torch.arange(16) < 8).repeat(n, 1).byte()) for n in (9, 12)]
    _, (images, labels, real) = pasted(dataset)
    together = F.binary_cross_entropy_with_logits(images[:, 0], labels.float(), real.float(), reduction="sum")
    alone = [F.binary_cross_entropy_with_logits(x[0], y.float(), reduction="sum") for x, y in dataset]
    torch.testing.assert_close(together, sum(alone))


@pytest.mark.parametrize("as_tuple", [False, True])
def test_rows_of_objects_are_marked(as_tuple):
    dataset = [
        {"image": torch.rand(3, 9, 9), "rows": torch.ones(n, 5), "area": torch.ones(n)} for n in (1, 3, 0, 2)
    ]
    _, batch = pasted([tuple(sample.values()) for sample in dataset] if as_tuple else dataset)
    rows, real = (batch[1], batch[3]) if as_tuple else (batch["rows"], batch["rows_mask"])
    assert torch.equal(rows[real], torch.ones(6, 5))


@pytest.mark.parametrize("as_dicts", [False, True])
def test_graphs_are_joined_as_pyg_joins_them(as_dicts):
    data = need("torch_geometric.data")
    torch.manual_seed(0)
    graphs = [data.Data(torch.rand(n, 4), torch.randint(n, (2, 2 * n))) for n in (3, 5, 4)]
    report, batch = pasted([graph.to_dict() for graph in graphs] if as_dicts else graphs)
    wanted = data.Batch.from_data_list(graphs)
    assert all(torch.equal(batch[key], wanted[key]) for key in ("x", "edge_index"))
    assert {field.path for field in report.fields} == {"x", "edge_index"}


@pytest.mark.parametrize("counts", [(3, 3), (1, 4, 2)])
def test_lists_of_crops_become_one_batch(counts):
    dataset = [[{"image": torch.rand(1, 8, 8 + n), "label": torch.ones(8, 8 + n).long()}] * n for n in counts]
    report, batch = pasted(dataset)
    assert len(batch["image"]) == len(batch["label"]) == sum(counts)
    assert not report.faulty
    assert len(pasted(dataset, layouts={"": ab.Flatten(), "label": ab.Pad(fill=-1)})[1]["label"]) == sum(
        counts
    )


def test_views_of_two_sizes_stay_apart():
    _, (large, small) = pasted([[{"x": torch.rand(3, n, n)} for n in (16, 8)]] * 2)
    assert (large["x"].shape[-1], small["x"].shape[-1]) == (16, 8)


@pytest.mark.parametrize(("usual", "odd"), [((3, 20), (20, 24, 3)), ((80,), (300, 80))])
def test_a_sample_with_its_axes_in_another_order_is_found_and_left_out(usual, odd):
    dataset = [{"x": np.ones((*usual, 220 + 9 * n), "float32")} for n in range(20)]
    dataset[7] = {"x": np.ones(odd, "float32")}
    report, batch = pasted(dataset)
    assert [finding.indices for finding in report.findings if finding.kind == "axes"] == [(7,)]
    assert batch["x"].shape[: 1 + len(usual)] == (19, *usual)


@pytest.mark.parametrize("format", ["numpy", "pandas"])
def test_a_hugging_face_dataset_is_read_in_any_format(format):
    columns = {
        "ids": [[1], [2, 3], []],
        "boxes": [[[1.0, 2, 3, 4]], [], [[1.0, 2, 3, 4]] * 2],
        "y": [0, 1, 2],
    }
    report, batch = pasted(need("datasets").Dataset.from_dict(columns).with_format(format))
    assert not report.faulty
    assert batch["ids"][batch["ids_mask"]].tolist() == [1, 2, 3]
    assert batch["y"].tolist() == [0, 1, 2]


def test_a_mask_and_labels_follow_tokens_that_are_padded_on_the_left():
    dataset = [{"input_ids": [5] * n, "attention_mask": [1] * n, "labels": [5] * n} for n in (1, 3)]
    _, batch = pasted(dataset, layouts={"input_ids": ab.Pad(fill=7, side="left")})
    assert [batch[key][0].tolist() for key in dataset[0]] == [[7, 7, 5], [0, 0, 1], [-100, -100, 5]]


def test_a_label_follows_the_multiples_of_its_image():
    dataset = [{"image": torch.rand(3, n, 20), "label": torch.ones(n, 20).long()} for n in (9, 12)]
    _, batch = pasted(dataset, layouts={"image": ab.Pad(axes=(-2, -1), multiple_of=32)})
    assert batch["image"].shape[-2:] == batch["label"].shape[-2:] == (32, 32)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"pixel_values": torch.rand(3, n, 16), "pixel_mask": torch.ones(n, 16).long()},
        lambda n: {"input": torch.ones(n, 16, 3).byte(), "target": torch.ones(n, 16, 3).byte()},
        lambda n: (torch.rand(3, n, 16), torch.full((n, 16), 900).to(torch.uint16)),
        lambda n: ("a.wav", torch.ones(100 * n, dtype=torch.int16)),
        lambda n: (3, torch.ones(n).long()),
    ],
    ids=["pixel mask", "photograph", "depth", "sound", "tokens"],
)
def test_what_holds_no_classes_gets_no_ignore_index(make):
    dataset = [make(n) for n in (9, 12)]
    _, batch = pasted(dataset)
    key = list(dataset[0])[1] if isinstance(dataset[0], dict) else 1
    assert batch[key].long().sum() == sum(sample[key].long().sum() for sample in dataset)


def test_a_label_of_another_depth_and_an_edge_to_no_node_are_found():
    volumes = [
        {"image": torch.rand(1, 9 + n, 9, 9), "label": torch.ones(1, 9 + n, 9, 9).long()} for n in range(6)
    ]
    volumes[4]["label"] = volumes[4]["label"][:, 2:]
    graphs = [{"x": torch.rand(3 + n, 4), "edge_index": torch.ones(2, 9 + n).long()} for n in range(6)]
    graphs[4]["edge_index"][0, 0] = 7
    assert pasted(volumes)[0].faulty == pasted(graphs)[0].faulty == (4,)


def test_a_graph_beside_its_label_is_joined():
    data = need("torch_geometric.data")
    dataset = [(data.Data(torch.rand(n, 4), torch.tensor([[0] * n, [1] * n])), n) for n in (2, 3)]
    assert pasted(dataset)[1][0]["edge_index"].tolist() == [[0, 0, 2, 2, 2], [1, 1, 3, 3, 3]]


def test_an_image_with_no_objects_is_no_fault():
    boxes = need("torchvision.tv_tensors").BoundingBoxes([[1, 1, 5, 5.0]], format="XYXY", canvas_size=(9, 9))
    targets = [{"image_id": 0, "boxes": boxes, "labels": torch.tensor([3])}, {"image_id": 1}]
    report, (_, batch) = pasted([(torch.rand(3, 9, 9), target) for target in targets])
    assert report.ok
    assert batch["boxes_mask"].tolist() == [[True], [False]]


@pytest.mark.parametrize(
    ("sound", "odd"),
    [
        (np.float32([[0, 0.5, 0.5, 0.2, 0.2]]), np.float32([[0, 0.5, 0.5, -0.2, 0.2]])),
        (np.float32([[5, 5, 10, 10]]), np.float32([[-500, -400, 10, 10]])),
        ([{"bbox": [40, 40, 60, 60], "bbox_label": 1}], [{"bbox": [40, 40, -5, 60], "bbox_label": 1}]),
    ],
    ids=["YOLO", "far outside", "corners in records"],
)
def test_only_the_impossible_box_is_found(sound, odd):
    dataset = [
        {"image": np.ones((64, 64, 3), "uint8"), "boxes": odd if at == 2 else sound} for at in range(6)
    ]
    assert [f.indices for f in ab.doctor(dataset).findings if f.severity != "note"] == [(2,)]


def test_float_masks_are_looked_into():
    dataset = [{"image": np.ones((3, 16, 16)), "mask": np.zeros((16, 16), "float32")}] * 6
    assert [finding.kind for finding in ab.doctor(dataset).findings] == ["blank"]


def test_an_unnamed_map_of_floats_is_said_to_be_unjudged():
    report = ab.doctor([(np.ones((3, 16, 16)), np.zeros((16, 16), "float32"))] * 2)
    assert [skipped.path for skipped in report.skipped if skipped.kind == "field"] == ["1"]


def test_an_images_mask_does_not_mark_the_number_of_its_objects():
    dataset = [
        {"image": torch.rand(9 + n, 20, 3), "masks": torch.ones(9 + n, 20, 1 + n % 2).bool()}
        for n in range(4)
    ]
    _, batch = pasted(dataset)
    assert batch["masks_mask"].sum() == batch["masks"].sum()
