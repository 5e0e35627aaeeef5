import copy
import dataclasses
import gc
import pickle
import weakref
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anybatch import BatchError
from anybatch.geometry import Resize, restore
from tests.support import need

torch = need("torch")
Image = need("PIL.Image")
tv_tensors = need("torchvision.tv_tensors")

IMAGE = np.zeros((20, 30, 3), np.uint8)
LIBRARIES = pytest.mark.parametrize("native", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 120, shape).astype(dtype)


def outline(mask):
    rows, columns = np.nonzero(np.asarray(mask))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("native", [np.asarray, torch.from_numpy, Image.fromarray])
@pytest.mark.parametrize("limits", [{"short": 150}, {"long": 50}, {"canvas": (200, 160)}, {"pixels": 20_000}])
def test_image_mask_box_keypoints_and_polygon_stay_on_one_another(native, limits):
    picture = np.zeros((60, 100), np.uint8)
    picture[10:40, 20:90] = 200
    sample = {
        "image": native(picture),
        "mask": native(picture),
        "boxes": np.array([[20, 10, 90, 40]]),
        "points": np.array([[20, 10, 2], [90, 40, 1]]),
        "polygon": [[20, 10, 90, 40]],
    }
    fields = {"boxes": "boxes", "masks": "mask", "keypoints": "points", "polygons": "polygon"}
    out = Resize(**limits, **fields, mask_fill=0)(sample)
    box = out["boxes"][0]
    assert type(out["image"]) is type(out["mask"]) is type(sample["image"])
    np.testing.assert_allclose(outline(out["mask"]), box, atol=0.5)
    np.testing.assert_allclose(outline(np.asarray(out["image"]) >= 100), box, atol=0.6)
    np.testing.assert_allclose(out["points"], [[*box[:2], 2], [*box[2:], 1]])
    np.testing.assert_allclose(out["polygon"], [box], rtol=1e-6)


@pytest.mark.parametrize(
    ("box_format", "before", "after"),
    [
        ("xyxy", [3, 2, 9, 12], [6, 24, 18, 44]),
        ("XYWH", [3, 2, 6, 10], [6, 24, 12, 20]),
        ("cxcywh", [6, 7, 6, 10], [12, 34, 12, 20]),
        ("yxyx", [2, 3, 12, 9], [24, 6, 44, 18]),
    ],
)
@pytest.mark.parametrize("normalized", [False, True])
def test_boxes_of_each_format_land_on_the_canvas(box_format, before, after, normalized):
    order = -1 if box_format == "yxyx" else 1
    old, new = (np.tile(size[::order], 2) if normalized else 1 for size in ((30, 20), (60, 80)))
    resize = Resize(canvas=(80, 60), boxes="boxes", box_format=box_format, normalized=normalized)
    np.testing.assert_allclose(
        resize({"image": IMAGE, "boxes": np.array(before) / old})["boxes"] * new, after
    )


@pytest.mark.parametrize("short", [11, 45])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_pixels_are_those_of_the_library(short, interpolation):
    functional = need("torchvision.transforms.v2.functional")
    array, resize = noise(20, 30, 3), Resize(short=short, image="", interpolation=interpolation)
    size, method = resize.output_size((20, 30)), Image.Resampling[interpolation.upper()]
    expected = np.asarray(Image.fromarray(array).resize(size[::-1], method))
    np.testing.assert_array_equal(resize(Image.fromarray(array)), expected)
    np.testing.assert_array_equal(resize(array), expected)
    tensor = torch.from_numpy(array).permute(2, 0, 1).float()
    torch.testing.assert_close(
        resize(tensor), functional.resize(tensor, list(size), method), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "float16", "float32", "float64"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_libraries_and_layouts_agree_and_keep_the_dtype(dtype, channels, antialias):
    array = noise(20, 30, channels, dtype=dtype)
    first, last = (Resize(short=12, image="", channels=c, antialias=antialias) for c in ("first", "last"))
    results = [
        last(array),
        last(torch.from_numpy(array)).numpy(),
        first(array.transpose(2, 0, 1)).transpose(1, 2, 0),
        first(torch.from_numpy(array.transpose(2, 0, 1).copy())).numpy().transpose(1, 2, 0),
    ]
    for result in results:
        assert (result.shape, result.dtype) == ((12, 18, channels), dtype)
        np.testing.assert_allclose(result.astype(float), results[0].astype(float), atol=1.01)


@LIBRARIES
@pytest.mark.parametrize(
    ("shape", "channels", "expected"),
    [
        ((5, 3, 20, 30), None, (5, 3, 40, 60)),
        ((3, 5, 20, 30), None, (3, 5, 40, 60)),
        ((5, 20, 30, 3), None, (5, 40, 60, 3)),
        ((1, 3, 5, 20, 30), "first", (1, 3, 5, 40, 60)),
        ((0, 3, 20, 30), "first", (0, 3, 40, 60)),
    ],
)
def test_video_is_resized_frame_by_frame(native, shape, channels, expected):
    video = noise(*shape)
    out = Resize(short=40, image="", channels=channels)(native(video))
    assert out.shape == expected
    alone = Resize(short=40, image="", channels="last" if shape[-1] == 3 else "first")
    for index in range(len(video)):
        np.testing.assert_array_equal(out[index], alone(native(video[index])))


def test_several_images_and_lists_of_frames_share_one_size():
    sample = {"frames": [Image.fromarray(IMAGE)] * 2, "depth": np.zeros((20, 30), np.float32)}
    out = Resize(short=40, image=["frames", "depth"])(sample)
    assert [frame.size for frame in out["frames"]] == [(60, 40)] * 2
    assert out["depth"].shape == (40, 60)


@given(
    st.integers(1, 40), st.integers(1, 40), st.integers(1, 70), st.sampled_from(["int64", "bool", "float16"])
)
def test_masks_take_the_pixel_under_each_centre(height, width, long, dtype):
    masks = (noise(2, height, width, dtype=np.int64) % 3 * (2**40 + 1 if dtype == "int64" else 1)).astype(
        dtype
    )
    resize = Resize(long=long, masks=["numpy", "torch"])
    out = resize(
        {"image": np.zeros((height, width), np.uint8), "numpy": masks, "torch": torch.from_numpy(masks)}
    )
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip((height, width), out["image"].shape)
    )
    for name in ("numpy", "torch"):
        np.testing.assert_array_equal(np.asarray(out[name]), masks[:, rows][:, :, columns], strict=True)


@LIBRARIES
def test_letterbox_fills_each_field_with_its_own_value(native):
    sample = {
        "image": native(np.full((3, 20, 30), 9, np.uint8)),
        "label": native(np.ones((20, 30, 1), np.int64)),
        "instances": native(np.ones((2, 20, 30), bool)),
    }
    options = {"canvas": (60, 60), "masks": ["label", "instances"], "fill": (1, 2, 3), "mask_fill": 255}
    for align, top in ("center", 10), ("corner", 0):
        out = Resize(**options, align=align)(sample)
        real = np.zeros((60, 60), bool)
        real[top : top + 40] = True
        np.testing.assert_array_equal(out["image"], np.where(real, 9, np.reshape([1, 2, 3], (3, 1, 1))))
        np.testing.assert_array_equal(out["label"][..., 0], np.where(real, 1, 255))
        np.testing.assert_array_equal(out["instances"], [real, real])


def test_a_palette_label_keeps_its_indices_and_colours():
    label = Image.fromarray(noise(20, 30) % 3)
    label.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    resize = Resize(canvas=(60, 60), masks="label", fill=114, mask_fill={"label": 255})
    out = resize({"image": Image.fromarray(IMAGE), "label": label})
    assert set(np.unique(out["label"])) == {0, 1, 2, 255}
    assert out["label"].getpalette()[:9] == label.getpalette()[:9]
    assert out["image"].getpixel((0, 0)) == (114, 114, 114)


def test_tv_tensors_keep_their_type_and_learn_their_canvas():
    boxes = tv_tensors.BoundingBoxes([[3, 2, 6, 10]], format="XYWH", canvas_size=(20, 30))
    target = {"boxes": boxes, "masks": tv_tensors.Mask(torch.ones(1, 20, 30, dtype=torch.uint8))}
    resize = Resize(
        canvas=(80, 60), image="0", boxes="1.boxes", masks="1.masks", mask_fill=0, record="1.geometry"
    )
    image, out = resize(tv_tensors.Image(torch.zeros(3, 20, 30)), target)
    assert (type(image), type(out["masks"])) == (tv_tensors.Image, tv_tensors.Mask)
    assert (out["boxes"].tolist(), out["boxes"].canvas_size) == ([[6, 24, 12, 20]], (80, 60))
    back = restore(out["geometry"], boxes=out["boxes"])["boxes"]
    assert (back.tolist(), back.canvas_size, back.format) == ([[3, 2, 6, 10]], (20, 30), boxes.format)
    with pytest.raises(BatchError, match="it says that it is xywh, not xyxy"):
        Resize(short=5, boxes="boxes", box_format="xyxy")({"image": IMAGE, "boxes": boxes})


def test_images_and_results_keep_their_gradient():
    image = torch.rand(3, 20, 30, requires_grad=True)
    out = Resize(canvas=(60, 60), record="geometry")({"image": image})
    restore(out["geometry"], logits=out["image"])["logits"].sum().backward()
    assert image.grad.min() > 0


@LIBRARIES
def test_empty_annotations_keep_their_shape(native):
    empties = {"boxes": (0, 4), "masks": (0, 20, 30), "keypoints": (0, 17, 3), "polygons": (0,)}
    sample = {
        "image": IMAGE,
        **{name: native(np.zeros(shape, np.float32)) for name, shape in empties.items()},
    }
    resize = Resize(canvas=(50, 70), **{name: name for name in empties})
    out = resize(sample)
    assert {name: out[name].shape for name in empties} == {**empties, "masks": (0, 50, 70)}
    out = resize({"image": IMAGE, **{name: [] for name in empties}})
    assert [out[name] for name in empties] == [[]] * 4


def test_unlabelled_keypoints_stay_unlabelled():
    resize = Resize(canvas=(80, 60), keypoints="points")
    assert resize({"image": IMAGE, "points": [0, 0, 0, 0, 0, 2]})["points"] == [0, 0, 0, 0, 20, 2]


def test_absent_annotations_are_allowed_only_when_asked():
    with pytest.raises(BatchError, match=r"(?s)Did you mean 'target.boxes'.*optional=True"):
        Resize(short=5, boxes="target.box")({"image": IMAGE, "target": {"boxes": []}})
    resize = Resize(short=40, boxes="target.boxes", optional=True)
    assert resize({"image": IMAGE, "target": {}})["target"] == {}
    assert resize({"image": IMAGE, "target": {"boxes": None}})["target"] == {"boxes": None}


@dataclasses.dataclass(frozen=True)
class Record:
    image: np.ndarray
    geometry: np.ndarray | None = None


def test_the_structure_is_kept():
    assert Resize(short=40, record="geometry")(Record(IMAGE)).geometry.dtype == np.int32
    pair = namedtuple("Pair", "image name")
    assert Resize(short=40)(pair(IMAGE, "a")).name == "a"
    _, label, record = Resize(short=40, image="0", record="2")((IMAGE, 7))
    assert (label, record.shape) == (7, (12,))


def test_the_sample_is_never_modified_and_resize_pickles():
    sample = {"image": noise(20, 30, 3), "target": [{"bbox": [1, 2, 3, 4], "mask": noise(20, 30)}]}
    for array in sample["image"], sample["target"][0]["mask"]:
        array.flags.writeable = False
    before = copy.deepcopy(sample)
    resize = Resize(short=40, boxes="target.*.bbox", masks="target.*.mask", record="geometry")
    assert pickle.loads(pickle.dumps(resize))(sample)["target"][0]["bbox"] == [2, 4, 6, 8]
    np.testing.assert_equal(sample, before)
    assert repr(Resize(short=40, masks="label")) == "Resize(short=40, masks='label')"


def test_images_are_freed_without_the_garbage_collector():
    resize, given = Resize(short=40, boxes="boxes", record="geometry"), noise(20, 30, 3)
    gc.disable()
    try:
        references = weakref.ref(given), weakref.ref(resize({"image": given, "boxes": []})["image"])
        del given
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@LIBRARIES
def test_a_sliver_keeps_one_pixel(native):
    assert Resize(long=10, image="")(native(np.zeros((1, 900), np.float32))).shape == (1, 10)


@pytest.mark.parametrize(
    ("options", "sample", "message"),
    [
        ({}, {"image": np.zeros((0, 30, 3))}, r"'image': it has no pixels, in shape \(0, 30, 3\)"),
        ({}, {"image": np.zeros((3, 50, 3))}, 'ambiguous in shape .* channels="first"'),
        ({}, {"image": np.zeros((8, 50, 60))}, "ambiguous"),
        ({}, {"image": "cat.jpg"}, "it is a str, not an array"),
        ({}, {"image": []}, "holds no image"),
        ({}, {"img": IMAGE}, "Did you mean 'img'"),
        ({"channels": "first"}, {"image": IMAGE}, 'Did you mean channels="last"'),
        ({"masks": "a"}, {"a": np.zeros((20, 31))}, r"'a': its shape \(20, 31\) does not match .* 20 x 30"),
        ({"masks": "a"}, {"a": np.zeros((30, 20))}, "EXIF"),
        (
            {"masks": "a", "canvas": (9, 9)},
            {"a": noise(20, 30)},
            r"(?s)real class.*mask_fill=\{'a': IGNORE_INDEX\}",
        ),
        ({"masks": "a", "canvas": (9, 9), "mask_fill": -1}, {"a": noise(20, 30)}, "does not fit its uint8"),
        ({"canvas": (9, 9), "fill": (1, 2)}, {}, "it has 3 channels"),
        ({"boxes": "a"}, {"a": np.zeros((2, 5))}, r"4 columns, but its shape is \(2, 5\)"),
        ({"boxes": "a"}, {"a": [{"bbox": [0] * 4}]}, "neither an array nor"),
        ({"boxes": "a"}, {"a": None}, "optional=True"),
        ({"keypoints": "a"}, {"a": np.zeros((2, 51))}, "reshape"),
        ({"polygons": "a"}, {"a": [[1, 2, 3]]}, "a polygon is"),
        ({"record": "a"}, {"a": 1}, "would overwrite"),
    ],
)
def test_faulty_samples_are_explained(options, sample, message):
    with pytest.raises(BatchError, match=message):
        Resize(short=10, **options)(sample if "img" in sample else {"image": IMAGE, **sample})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"short": None}, "Give a size"),
        ({"short": 0}, "positive integer"),
        ({"short": (600, 800)}, "positive integer"),
        ({"long": 5}, "Did you mean short=5, long=10"),
        ({"canvas": 640}, r"\(height, width\)"),
        ({"box_format": "pascal"}, "'xyxy', 'xywh', 'cxcywh', 'yxyx'"),
        ({"channels": "CHW"}, "'first', 'last'"),
        ({"masks": "image"}, "named in image and again in masks"),
        ({"masks": "label", "mask_fill": {"lable": 1}}, "not among"),
        ({"fill": "edge"}, "fill must be a number"),
    ],
)
def test_bad_options_fail_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        Resize(**{"short": 10, **options})
