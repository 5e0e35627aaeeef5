"""Arrays as they really arrive: strided, read-only, bfloat16, typed, on a device, or with a gradient."""

import numpy as np
import pytest

import anybatch as ab
from tests.collate.faults import fault
from tests.support import need

torch = need("torch")
tv_tensors = need("torchvision.tv_tensors")
Image = need("PIL.Image")

cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "form",
    [lambda a: a[::-1, ::-1], lambda a: a.T, lambda a: a.astype(">f4"), read_only, lambda a: torch.from_numpy(a).T,
     lambda a: torch.from_numpy(a)[:1].expand(5, -1), lambda a: torch.from_numpy(a * 1j).conj()],
)  # fmt: skip
@pytest.mark.parametrize("heights", [(5, 5), (5, 7)])
def test_any_memory_layout_gives_the_same_values(form, heights):
    arrays = [form(np.arange(n * 6, dtype="float32").reshape(n, 6)) for n in heights]
    batch, sizes = ab.Collate(with_sizes=True, framework="torch")(arrays)
    assert [sample.tolist() for sample in ab.uncollate(batch, sizes)] == [array.tolist() for array in arrays]


@pytest.mark.parametrize("layout", [ab.Pad(fill=-1.5), ab.Pack(), ab.Pad(fill="edge")])
def test_bfloat16_keeps_its_bits(layout):
    tensors = [torch.randn(n, 3).bfloat16() for n in (2, 5)]
    batch, sizes = ab.Collate({"": layout}, with_sizes=True)(tensors)
    assert batch.dtype == torch.bfloat16
    assert all(map(torch.equal, ab.uncollate(batch, sizes), tensors))
    if layout.fill == -1.5:
        assert batch[0, -1].tolist() == [-1.5] * 3


def test_conversion_to_bfloat16_rounds_as_torch_does():
    tensor = torch.randn(5000) * 1e3
    assert torch.equal(ab.Collate({"": ab.Pad(dtype=torch.bfloat16)})([tensor])[0], tensor.bfloat16())


@pytest.mark.parametrize("layout", [ab.Pad(), ab.Pad(side="left"), ab.Pack(), ab.Pack(length=9), ab.Nested()])
@pytest.mark.parametrize("device", ["cpu", cuda])
def test_gradients_flow_back_to_the_samples(layout, device):
    tensors = [torch.rand(n, 2, device=device, requires_grad=True) for n in (1, 3)]
    batch = ab.Collate({"": layout})(tensors)
    ((batch.values() if batch.is_nested else batch) ** 2).sum().backward()
    for tensor in tensors:
        torch.testing.assert_close(tensor.grad, 2 * tensor.detach())


@pytest.mark.parametrize("device", ["meta", cuda])
def test_tensors_stay_on_their_device_with_their_masks(device):
    samples = [{"x": torch.ones(n, 2, device=device), "y": torch.ones(n, device=device)} for n in (1, 3)]
    batch, sizes = ab.Collate({"x": ab.Pad(mask="m"), "y": ab.Pack(offsets="o")}, with_sizes=True)(samples)
    assert {value.device.type for value in batch.values()} == {device}
    assert [tuple(value.shape) for value in batch.values()] == [(2, 3, 2), (4,), (2, 3, 2), (3,)]
    assert ab.mask(sizes["x"], like=batch["x"]).device.type == device
    fault([*samples, {"x": torch.ones(1, 2), "y": torch.ones(1)}], match="different devices")


def test_colour_pictures_are_padded_with_black_and_label_pictures_need_a_fill():
    batch = ab.collate([Image.new("RGB", size, (1, 2, 3)) for size in ((4, 2), (3, 5))])
    assert (batch.shape, batch.dtype) == ((2, 5, 4, 3), "uint8")
    assert (batch[0, 0, 0].tolist(), batch[0, 4, 0].tolist()) == ([1, 2, 3], [0, 0, 0])
    fault([Image.new("P", size) for size in ((4, 2), (3, 5))], match="0 may be a real class")


def test_typed_images_need_no_fill_and_typed_masks_do():
    arrays = [torch.ones(3, n, n, dtype=torch.uint8) for n in (2, 3)]
    batch = ab.collate(list(map(tv_tensors.Image, arrays)))
    assert (type(batch), batch.sum().item()) == (torch.Tensor, 39)
    fault(list(map(tv_tensors.Mask, arrays)), match="0 may be a real class")


@pytest.mark.parametrize("counts", [(1, 1), (1, 2)])
def test_boxes_of_mixed_formats_are_refused(counts):
    boxes = [
        tv_tensors.BoundingBoxes(torch.ones(n, 4), format=style, canvas_size=(9, 9))
        for n, style in zip(counts, ("XYXY", "XYWH"))
    ]
    fault(boxes, match="different formats.*XYXY.*XYWH")


def test_the_batch_is_in_the_library_of_the_samples_unless_another_is_asked_for():
    samples = [{"id": 1, "x": torch.ones(2), "y": np.ones(2)}]
    assert {type(value) for value in ab.collate(samples).values()} == {torch.Tensor}
    assert {type(value) for value in ab.Collate(framework="numpy")(samples).values()} == {np.ndarray}


def test_a_batch_of_one_does_not_alias_its_sample():
    for sample in (np.ones(3), torch.ones(3)):
        for layouts in (None, {"": ab.Pack()}):
            ab.Collate(layouts)([sample])[...] = 0
            assert sample.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_large_images_are_padded_plane_by_plane_with_nothing_left_over(dtype):
    shapes = [(3, 400, 500), (3, 450, 300), (2, 100, 500), (1, 450, 20), (3, 0, 0)]
    images = [np.full(shape, 7, dtype) for shape in shapes]
    images[1] = np.asfortranarray(images[1])
    np.full((5, 3, 450, 500), 9, dtype)  # Freed at once, so the batch may get memory that is not zero.
    batch = ab.Collate({"": ab.Pad(fill=0, axes=(0, 1, 2))})(images)
    for row, image in zip(batch, images, strict=True):
        assert (row[tuple(map(slice, image.shape))] == 7).all()
        assert np.count_nonzero(row) == image.size
