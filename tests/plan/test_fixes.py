"""The fixes that the planner and the loaders print, pasted."""

import re

import numpy as np
import pytest

import anybatch as ab
from anybatch._cli import main
from tests.support import need

torch = need("torch")
Image = need("PIL.Image")
DataLoader = need("anybatch.torch").DataLoader


def refusal(call):
    with pytest.raises((ValueError, TypeError)) as caught:
        call()
    return str(caught.value)


def paste(text, option, **names):
    (line,) = re.findall(rf"^  ({option}=.*)", text, re.MULTILINE)
    return eval(f"dict({line}\n)", {"ab": ab, "Pack": ab.Pack, **names})


def test_the_layouts_for_pack_give_the_loss_of_each_sample_alone():
    samples = [
        {"ids": np.arange(n), "labels": np.arange(n)[::-1].copy(), "prompt": np.arange(1 + n % 3)}
        for n in (3, 7, 5, 4, 6)
    ]
    text = refusal(lambda: DataLoader(samples, batch_size=2, pack=12))
    with pytest.raises(NameError):
        paste(text, "layouts")
    layouts = paste(text, "layouts", FILL_FOR_IDS=9, FILL_FOR_LABELS=-100, FILL_FOR_PROMPT=9)
    model = torch.nn.Embedding(10, 10)

    def loss(ids, labels):
        logits = model(torch.as_tensor(ids).flatten())
        return torch.nn.functional.cross_entropy(logits, torch.as_tensor(labels).flatten(), reduction="sum")

    batches = list(DataLoader(samples, batch_size=2, pack=12, **layouts))
    packed = sum(loss(batch["ids"], batch["labels"]) for batch in batches)
    torch.testing.assert_close(packed, sum(loss(sample["ids"], sample["labels"]) for sample in samples))
    for batch in batches:
        assert torch.equal(batch["segments"] < 0, batch["ids"] == 9)
        assert torch.equal(batch["prompt_segments"] < 0, batch["prompt"] == 9)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda n: np.ones(n, np.int64), "FILL"),
        (lambda n: (np.ones(n, np.int64),), "FILL_FOR_0"),
        (lambda n: {"mel bins": np.ones((1, n), np.float32)}, "FILL_FOR_MEL_BINS"),
    ],
)
def test_the_layouts_for_pack_fit_any_sample(make, name):
    samples = [make(n) for n in (3, 7, 5)]
    layouts = paste(refusal(lambda: DataLoader(samples, batch_size=2, pack=12)), "layouts", **{name: 0})
    (batch,) = DataLoader(samples, batch_size=2, pack=12, **layouts)
    assert torch.utils._pytree.tree_leaves(batch)[0].sum() == 15


class Photos:
    """Enlarges the photos at `enlarged` after loading them."""

    def __init__(self, folder, enlarged):
        self.sizes = [(8 + at % 5, 12 + at % 3) for at in range(40)]
        self.files, self.enlarged = [str(folder / f"{at:02}.png") for at in range(40)], enlarged
        for file, size in zip(self.files, self.sizes):
            Image.new("L", size[::-1]).save(file)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with Image.open(self.files[index]) as image:
            scale = 2 if index in self.enlarged else 1
            return {"image": np.ones((image.height * scale, image.width * scale), np.float32)}


@pytest.mark.parametrize("enlarged", [range(40), [22, 23, 37]])
def test_sizes_from_before_a_resize_are_mended(tmp_path, enlarged):
    dataset = Photos(tmp_path, enlarged)
    text = refusal(lambda: list(DataLoader(dataset, budget=800, sizes=dataset.sizes)))
    batches = list(DataLoader(dataset, budget=800, **paste(text, "sizes", dataset=dataset)))
    assert max(batch["image"].numel() for batch in batches) <= 800
    assert sum(batch["image"].sum() for batch in batches) == sum(
        dataset[at]["image"].size for at in range(40)
    )


def test_load_all_finds_a_resize_that_the_headers_hide(tmp_path):
    dataset = Photos(tmp_path, [37])
    assert ab.find_sizes(dataset)["image"][37].tolist() == [10, 13]
    assert ab.find_sizes(dataset, load_all=True)["image"][37].tolist() == [20, 26]


def test_the_code_that_plan_prints_gives_the_row_for_a_dataset_that_resizes(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"ab": ab, "DataLoader": DataLoader, "dataset": Photos(tmp_path, range(40))}
    main(["plan", ".", "--budget", "2000"])
    eval(re.search(r"ab\.save_sizes.*", capsys.readouterr().out)[0], names)
    main(["plan", "measured.npz", "--budget", "2000", "--multiple-of", "4"])
    output = capsys.readouterr().out
    options, steps = re.search(r"(budget=\S+) +(\d+)", output).groups()
    names["sizes"] = ab.load_sizes("measured.npz")
    sampler, loader = (
        eval(line.replace("OPTIONS", options), names) for line in re.findall(r"\S+\(.*OPTIONS.*", output)
    )
    assert len(sampler) == len(loader) == int(steps)
    assert all(batch["image"].numel() <= 2000 and batch["image"].shape[-1] % 4 == 0 for batch in loader)


@pytest.mark.parametrize(
    "options", [{"budget": 8}, {"budget": 8, "max_shapes": 2}, {"pack": 8, "batch_size": 2}]
)
def test_every_choice_for_a_sample_that_is_too_large_works(options):
    lengths = [3, 4, 20]
    choices = re.findall(r"^  (\w+=.*)", refusal(lambda: ab.BatchSampler(lengths, **options)), re.MULTILINE)
    assert len(choices) >= 2
    for choice in choices:
        sampler = ab.BatchSampler(lengths, **options | eval(f"dict({choice}\n)"))
        assert {index for batch in sampler for index in batch} == ({0, 1} if "skip" in choice else {0, 1, 2})


def test_the_key_for_a_stream_is_left_to_the_user():
    """`len` of a dict would count its keys, and group nothing."""
    stream = ({"ids": [1] * n} for n in (1, 9, 1, 9))
    call = refusal(lambda: ab.find_sizes(stream)).splitlines()[-1].strip()
    batches = eval(call, {"ab": ab, "stream": stream, "SIZE_OF": lambda s: len(s["ids"]), "BATCH_SIZE": 2})
    assert sorted([len(sample["ids"]) for sample in batch] for batch in batches) == [[1, 1], [9, 9]]


def test_the_fix_for_a_table_of_another_format_does_not_overwrite_it(tmp_path):
    table = tmp_path / "sizes.csv"
    table.write_text("3\n5\n")
    call = refusal(lambda: ab.load_sizes(table)).splitlines()[-1].strip()
    eval(call, {"ab": ab, "dataset": [np.ones(3), np.ones(5)], "PATH": tmp_path / "new.npz"})
    assert (table.read_text(), ab.load_sizes(tmp_path / "new.npz")[""].tolist()) == ("3\n5\n", [[3], [5]])


class Jittered:
    """Gives channels last, and another height on every read."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return np.ones((np.random.randint(1, 30), 4 + index % 3, 3), np.float32)


@pytest.mark.filterwarnings("ignore:.*change between reads")
def test_the_fixes_for_a_random_resize_pad_the_right_axes():
    text = refusal(lambda: DataLoader(Jittered(), batch_size=4, max_shapes=2))
    largest = paste(text, "sizes", LARGEST_SIZES=[(29, 4 + index % 3) for index in range(24)])
    shapes = {batch.shape for batch in DataLoader(Jittered(), batch_size=4, max_shapes=2, fill=0, **largest)}
    assert len(shapes) <= 2
    layout = eval(
        re.search(r"Pad\(.*multiple_of.*", text)[0], {"Pad": ab.Pad, "AXES": (0, 1), "MULTIPLE": 32}
    )
    loader = DataLoader(Jittered(), batch_size=4, bucket=True, layouts={"": layout})
    assert {batch.shape for batch in loader} == {(4, 32, 32, 3)}


def test_the_loss_that_accumulate_shows_leaves_out_any_ignored_class():
    model, accumulate = torch.nn.Linear(2, 3), need("anybatch.torch").accumulate
    inputs, labels = torch.rand(4, 2), torch.tensor([0, 255, 2, 255])
    text = refusal(lambda: accumulate(model, [(inputs, labels)], lambda batch: model(batch[0]).sum()))
    names = {"cross_entropy": torch.nn.functional.cross_entropy, "IGNORE_INDEX": 255}
    exec("def loss_of(logits, labels):\n" + text.partition("\n")[2], names)
    loss, count = names["loss_of"](model(inputs), labels)
    torch.testing.assert_close(loss / count, names["cross_entropy"](model(inputs[::2]), labels[::2]))
