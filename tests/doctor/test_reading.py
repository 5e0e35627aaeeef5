import itertools
import os
import random
import sys
from functools import partial

import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import Made, examine, faults, loaded, only, picture, save


def clip(index):
    if index % 40 == 7:
        raise KeyError("frames")
    return {"x": np.full((3 if index != 11 else 1, 8 + index % 5, 8), np.nan if index == 50 else 0.0)}


def flip(image):
    return image[..., ::-1]


def jitter(image, rng=random):
    return image[:, : int(8 + 20 * rng.random())]


def centre(image):
    return image[:, :8]


class Piped:
    def __init__(self, *steps):
        self.steps, self.reads = list(steps), 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.reads += 1
        image = np.zeros((3, 32, 32))
        for step in self.steps:
            image = step(image)
        return {"image": image}


class Counting:
    def __init__(self):
        self.rng, self.calls = np.random.default_rng(0), 0

    def __call__(self, image):
        self.calls += 1
        return jitter(image, self.rng)


SHARED = [flip, jitter]


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


@pytest.mark.parametrize(
    ("steps", "blamed"),
    [
        ((flip, jitter, flip), "jitter (dataset.steps[1])"),
        ((flip, partial(jitter, rng=random.Random(1))), "jitter (dataset.steps[1])"),
        ((Counting(), flip), "Counting (dataset.steps[0])"),
        (
            (jitter, centre, lambda image: image.repeat(random.randint(1, 3), 2)),
            "<lambda> (dataset.steps[2])",
        ),
    ],
)
def test_the_step_that_changes_sizes_is_observed(steps, blamed):
    dataset = Piped(*steps)
    finding = only(examine(dataset), "changing")
    assert f"{blamed} was observed" in finding.message
    assert loaded(finding.fix, dataset, "image") == 6


def test_a_pipeline_in_a_global_is_found():
    def make(index):
        image = np.zeros((3, 32, 32))
        for step in SHARED:
            image = step(image)
        return image

    assert "jitter (step 1 of its list) was observed" in only(examine(Made(4, make)), "changing").message


def test_a_random_step_that_a_crop_evens_out_is_no_fault():
    assert examine(Piped(jitter, centre)).findings == ()


def test_sizes_that_change_on_purpose_are_a_note():
    report = examine(Piped(jitter), layouts={"image": ab.Pad(axes=1)})
    assert report.ok
    assert only(report, "changing").severity == "note"


def test_an_unseen_cause_is_not_called_observed():
    finding = only(examine(Made(5, lambda _: np.zeros((3, random.randint(8, 30), 8)))), "changing")
    assert "was not observed" in finding.message


def test_the_dataset_and_every_generator_are_left_as_they_were():
    step, own = Counting(), random.Random(3)
    dataset = Piped(step, partial(jitter, rng=own), jitter, lambda image: image + np.random.rand())

    def state():
        generators = (
            random.getstate(),
            np.random.get_state()[1:3][1],
            own.getstate(),
            step.rng.bit_generator.state,
        )
        return generators, step.calls, dataset.reads, list(dataset.steps), sys.getprofile()

    before = state()
    examine(dataset).to_html()
    assert state() == before


def test_a_sample_that_raises_is_a_finding_and_the_scan_goes_on():
    dataset = Made(100, clip)
    report = examine(dataset)
    assert faults(report) == [("raises", "", (7, 47, 87)), ("channels", "x", (11,)), ("nan", "x", (50,))]
    assert "KeyError in clip (test_reading.py:" in report.findings[0].message
    assert loaded(report.findings[0].fix, dataset, "x") == 95


def test_workers_give_the_same_report():
    assert examine(Made(100, clip), num_workers=2).to_json() == examine(Made(100, clip)).to_json()


def die(index):
    return os._exit(1) if index == 3 else index


def test_a_worker_that_dies_is_an_error_and_no_hang():
    with pytest.raises(ab.BatchError, match="worker process died"):
        examine(Made(8, die), num_workers=1)


def test_a_limit_is_stated():
    report = examine(Made(100, clip), limit=7)
    assert (report.ok, report.read, report.total, report.stopped) == (True, 7, 100, "limit")
    assert "first 7 of 100 samples" in str(report)


def test_ctrl_c_gives_the_report_so_far():
    def make(index):
        if index == 20:
            raise KeyboardInterrupt
        return clip(index)

    report = examine(Made(100, make))
    assert (report.read, report.stopped, report.faulty) == (20, "interrupted", (7, 11))


def test_an_endless_stream_is_read_so_far_and_says_so():
    report = examine([index] * (1 + index % 9) for index in itertools.count())
    assert (report.read, report.total, report.stopped) == (10_000, None, "unbounded")
    assert "may be endless" in str(report)


def test_a_slow_endless_stream_ends_on_time(monkeypatch):
    monkeypatch.setattr("anybatch._doctor._scanning._scan.STREAM_SECONDS", -1)
    assert examine(itertools.count()).read == 1


def test_a_stream_is_examined_like_a_dataset():
    def stream():
        return (clip(index) for index in range(8, 30))

    report = examine(stream())
    assert (faults(report), report.total, report.stopped) == ([("channels", "x", (3,))], 22, None)
    assert loaded(report.loader, stream(), "x") == 21


def test_streams_that_fail():
    ended = examine(clip(index) for index in range(20))
    assert (faults(ended), ended.stopped) == ([("raises", "", (7,))], "failing")
    assert examine(map(clip, itertools.repeat(7))).read == 100


def test_a_sample_that_contains_itself_is_a_finding():
    loop = {}
    loop["self"] = loop
    assert "contains itself" in only(examine([loop]), "raises").seen[0]


def test_files_are_named_from_the_datasets_list_or_from_the_sample(tmp_path):
    from PIL import Image

    files = [save(picture(mode="L" if at == 1 else "RGB"), tmp_path / f"{at}.png") for at in range(4)]
    files[2].write_bytes(files[2].read_bytes()[:200])

    def make(index):
        with Image.open(files[index]) as image:
            image.load()
            return image

    dataset = Made(4, make)
    assert only(examine(dataset), "channels").files == (str(files[1]),)
    dataset.samples = [(file, 0) for file in files]
    assert only(examine(dataset), "unreadable").files == (str(files[2]),)


@pytest.mark.parametrize(
    ("dataset", "options", "error", "words"),
    [
        ([], {}, ab.BatchError, "no samples"),
        (iter(()), {}, ab.BatchError, "no samples"),
        (3, {}, TypeError, "got int"),
        ({"train": [1]}, {}, TypeError, r'dataset\["train"\]'),
        ([1], {"limit": 0}, ValueError, "limit"),
        ([1], {"labels": "labels"}, TypeError, "folder"),
    ],
)
def test_what_is_no_dataset_is_refused(dataset, options, error, words):
    with pytest.raises(error, match=words):
        examine(dataset, **options)
