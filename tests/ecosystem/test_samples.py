"""The samples of other libraries batch as their users expect, or are refused with a fix that does."""

import json

import numpy as np
import pytest

import anybatch as ab
from tests.collate.faults import fault, fixes, mended
from tests.support import need

torch, pd = need("torch"), need("pandas")
DataLoader = need("anybatch.torch").DataLoader


@pytest.fixture(scope="module")
def crops():
    transforms = need("monai.transforms")
    torch.manual_seed(0)
    crop = transforms.RandSpatialCropSamplesd(["image", "label"], (4, 4, 4), num_samples=3).set_random_state(
        0
    )
    return [crop({"image": torch.rand(1, n, 8, 8), "label": torch.rand(1, n, 8, 8)}) for n in (6, 7, 8, 9)]


@pytest.mark.parametrize("layouts", [None, {"label": ab.Pad(fill=-1)}])
def test_the_fix_for_lists_of_crops_gives_the_batch_of_monai(crops, layouts):
    wanted = need("monai.data").list_data_collate(crops)
    batch = mended(crops, ab.Collate(layouts), match="Flatten")
    assert all(torch.equal(batch[key], wanted[key]) for key in ("image", "label"))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"bucket": True}])
def test_a_loader_flattens_lists_of_any_length(options):
    items = [[{"x": torch.full((n + 1,), float(n))}] * (n % 3) for n in range(1, 9)]
    batches = list(DataLoader(items, batch_size=4, layouts={"": ab.Flatten()}, real="real", **options))
    firsts = sorted(value for batch in batches for value in batch["x"][:, 0].tolist())
    assert firsts == [1, 2, 2, 4, 5, 5, 7, 8, 8]
    assert all(len(batch["real"]) == len(batch["x"]) for batch in batches)


def test_an_error_in_a_crop_names_its_item():
    items = [[{"x": np.ones((3, 9, 9))}] * 2, [{"x": np.ones((3, 9, 9))}, {"x": np.ones((1, 9, 9))}]]
    with pytest.raises(ab.BatchError, match=r"dataset index 1 \(batch item 1\): float64 \(1, 9, 9\)"):
        list(DataLoader(items, batch_size=2, layouts={"": ab.Flatten()}))


def test_a_budget_cannot_count_crops():
    with pytest.raises(ValueError, match="Flatten"):
        DataLoader([[torch.ones(3)]], budget=9, layouts={"": ab.Flatten()})


@pytest.mark.parametrize("lengths", [(8, 8), (8, 9)])
def test_meta_tensors_are_batched_plain_or_kept_with_their_metadata(lengths):
    meta_tensor = need("monai.data").MetaTensor
    volumes = [meta_tensor(torch.rand(1, n, 8, 8), affine=torch.eye(4) * n) for n in lengths]
    batch = ab.collate(volumes)
    assert type(batch) is torch.Tensor
    assert torch.equal(batch[0, :, :8], volumes[0].as_tensor())
    (kept,) = DataLoader(volumes, batch_size=2, num_workers=1, layouts={"": ab.Keep()})
    assert [int(volume.affine[0, 0]) for volume in kept] == list(lengths)


def test_graphs_are_kept_whole_or_joined_as_pyg_joins_them():
    data = need("torch_geometric.data")
    torch.manual_seed(0)
    graphs = []
    for n in (3, 5, 4):
        graphs.append(
            data.Data(torch.rand(n, 4), torch.randint(n, (2, 2 * n)), torch.rand(2 * n, 2), torch.ones(n))
        )
    wanted = data.Batch.from_data_list(graphs)
    (kept,) = DataLoader(graphs, batch_size=3, num_workers=1)
    assert torch.equal(data.Batch.from_data_list(kept).edge_index, wanted.edge_index)

    collate = ab.Collate({"x": ab.Pack(), "edge_index": ab.Pack(axis=1, shift_by="x")})
    batch = fixes(fault(graphs, collate, match="'edge_attr'"))[0](graphs)
    assert all(torch.equal(batch[key], wanted[key]) for key in ("x", "edge_index", "edge_attr", "y"))
    assert torch.equal(batch["x_segments"], wanted.batch)


@pytest.mark.parametrize(
    "keys", [("boxes", "labels"), ("boxes", "masks", "labels", "area"), ("masks", "labels")]
)
@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # From pycocotools.
def test_wrapped_coco_images_with_no_objects_have_empty_targets(tmp_path, keys, batch_size):
    datasets, counts = need("torchvision.datasets"), [2, 0, 0, 0, 1, 3]
    need("PIL.Image").new("RGB", (20, 16)).save(tmp_path / "a.png")
    one = {"bbox": [1, 2, 5, 6], "category_id": 3, "area": 30.5, "segmentation": [[1, 2, 6, 2, 6, 8]]}
    owners = [at for at, count in enumerate(counts) for _ in range(count)]
    content = {
        "images": [{"id": at, "file_name": "a.png"} for at in range(len(counts))],
        "annotations": [{**one, "id": number, "image_id": at} for number, at in enumerate(owners)],
    }
    (tmp_path / "a.json").write_text(json.dumps(content))
    plain = datasets.CocoDetection(tmp_path, tmp_path / "a.json")
    dataset = datasets.wrap_dataset_for_transforms_v2(plain, target_keys=("image_id", *keys))
    found = []
    for _, targets in DataLoader(dataset, batch_size=batch_size, fill=0):
        assert targets.keys() == {"image_id", *keys}
        assert targets["labels"].dtype == torch.int64
        assert all(targets[key].shape[1] == targets["labels"].shape[1] for key in keys)
        found += (targets["labels"] == 3).sum(1).tolist()
    assert found == counts


def test_labels_that_are_missing_beside_boxes_are_a_fault():
    boxes = need("torchvision.tv_tensors").BoundingBoxes([[0, 0, 1, 1.0]], format="XYXY", canvas_size=(9, 9))
    fault([{"boxes": boxes, "labels": torch.ones(1)}, {"boxes": boxes}], ab.Collate(fill=0), match="lack it")


ROWS = {
    "ids": [[], [], [1, 2], [3], [4], [5, 6, 7]],
    "boxes": [[], [], [[1.0, 2, 3, 4]], [], [[5.0, 6, 7, 8]] * 2, [[1.0, 1, 2, 2]]],
    "routes": [[], [], [[1, 2], [3]], [[4]], [[5], [6]], []],
    "objects": [[], [], [{"kind": 1}], [], [{"kind": 2}, {"kind": 3}], []],
    "text": ["a", "b", None, "d", "e", "f"],
    "words": [[], [], ["a"], ["b", "c"], [], ["d"]],
    "label": [0, 1, 2, 3, 4, 5],
}


@pytest.mark.parametrize("format", ["numpy", "torch", "pandas", "arrow", "polars"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_hugging_face_dataset_in_every_format(format, streamed):
    plain = need("datasets").Dataset.from_dict(ROWS)
    layouts = {
        "ids": ab.Pad(empty=(0,), dtype="int64"),
        "boxes": ab.Pad(empty=(0, 4), dtype="float32"),
        "routes": ab.Pad(empty=(0, 0), dtype="int64"),
        "objects": ab.Fields(),
        "objects.kind": ab.Pad(dtype="int64"),
    }
    dataset = (plain.to_iterable_dataset() if streamed else plain).with_format(format)
    loaders = [DataLoader(source, batch_size=2, layouts=layouts, fill=-1) for source in (plain, dataset)]
    for wanted, batch in zip(*loaders, strict=True):
        for key in ("ids", "boxes", "routes", "label"):
            torch.testing.assert_close(batch[key], wanted[key])
        torch.testing.assert_close(batch["objects"], wanted["objects"])
        assert [list(words) for words in batch["words"]] == wanted["words"]
        assert [text if isinstance(text, str) else None for text in batch["text"]] == wanted["text"]


@pytest.fixture
def frame():
    columns = {"id": [2**53 + 1, 2, 3], "score": np.float32([0.5, 1, 2]), "ids": [[1], [2, 3], []]}
    return pd.DataFrame({**columns, "text": ["a", None, "c"], "when": pd.to_datetime(["2020", None, "2021"])})


@pytest.mark.parametrize(
    "hand_over",
    [
        lambda frame: frame,
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_dict("series"),
        lambda frame: [frame.iloc[at] for at in range(3)],
        lambda frame: [frame.iloc[[at]] for at in range(3)],
        lambda frame: [row for _, row in frame.iterrows()],
        lambda frame: frame.convert_dtypes(),
        lambda frame: need("pyarrow").Table.from_pandas(frame),
    ],
)
def test_the_rows_of_a_table_in_every_form(frame, hand_over):
    batch = ab.Collate(fill=0)(hand_over(frame))
    assert batch["id"].tolist() == [2**53 + 1, 2, 3]
    assert batch["score"].tolist() == [0.5, 1, 2]
    assert batch["ids"].tolist() == [[1, 0], [2, 3], [0, 0]]
    assert batch["text"][::2] == ["a", "c"]
    assert pd.isna(batch["text"][1])
    assert pd.isna(batch["when"][1])


@pytest.mark.parametrize("gap", [float("nan"), pd.NA, None])
def test_a_missing_list_is_asked_about_and_not_taken_for_a_number(gap):
    samples = [{"x": [1.0, 2.0]}, {"x": gap}]
    assert mended(samples, match="empty=")["x"].tolist() == [[1, 2], [0, 0]]


def test_a_series_or_a_table_of_numbers_is_an_array():
    tables = [pd.DataFrame({"a": range(n), "b": np.full(n, 0.5)}) for n in (1, 2)]
    batch = ab.Collate(fill=-1)(
        [{"table": table, "column": table["a"], "row": table.iloc[0]} for table in tables]
    )
    assert batch["table"].tolist() == [[[0, 0.5], [-1, -1]], [[0, 0.5], [1, 0.5]]]
    assert batch["column"].tolist() == [[0, -1], [0, 1]]
    assert batch["row"].tolist() == [[0, 0.5]] * 2


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ([pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]})], "columns differ"),
        ([pd.DataFrame({"a": [2**53 + 1], "b": [0.5]})], "does not fit"),
    ],
)
def test_a_table_is_not_made_an_array_if_values_would_move_or_change(tables, words):
    assert mended([{"x": table} for table in tables], match=words)["x"][0] is tables[0]


def test_groups_of_rows_are_asked_about_and_each_answer_holds_every_row():
    groups = [group for _, group in pd.DataFrame({"a": [1.0, 1, 2], "b": [3.0, 4, 5]}).groupby("a")]
    columns, matrix, rows, kept = (
        fix(groups) for fix in fixes(fault(groups, ab.Collate(fill=0), match="rows"))
    )
    assert columns["b"].tolist() == [[3, 4], [5, 0]]
    assert rows["b"].tolist() == [3, 4, 5]
    assert matrix[0][matrix[1]].tolist() == [[1, 3], [1, 4], [2, 5]]
    assert kept[0] is groups[0]


def test_a_table_is_no_dataset_but_its_rows_are(frame):
    with pytest.raises(TypeError, match="Pass its rows") as caught:
        DataLoader(frame, batch_size=3, fill=0)
    rows = eval(str(caught.value).splitlines()[-1], {"dataset": frame})
    assert next(iter(DataLoader(rows, batch_size=3, fill=0)))["id"].tolist() == frame["id"].tolist()


def test_a_null_in_arrow_is_neither_a_category_nor_a_reason_to_round():
    arrow = need("pyarrow")
    kinds = arrow.Table.from_pandas(pd.DataFrame({"k": pd.Categorical(["cat", None, "dog"])}))
    assert ab.collate(kinds)["k"] == ["cat", None, "dog"]
    ids = arrow.table({"ids": [[2**53 + 1, 5], [3, None]]})
    for table in (ids, ids.to_pandas(types_mapper=pd.ArrowDtype), need("polars").from_arrow(ids)):
        assert ab.collate(table)["ids"] == [[2**53 + 1, 5], [3, None]]


def test_a_series_with_gaps_is_refused():
    fault([{"x": pd.Series([1, gap], dtype="Int64")} for gap in (2, None)], match="missing values")
