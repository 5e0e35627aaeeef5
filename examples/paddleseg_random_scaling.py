"""PaddleSeg: "all input arrays must have the same shape", though every file has the same size.

`ResizeStepScaling` with no crop after it gives another size on every read. This shows the failure, trains
at batch size 4 in a loop of its own and with PaddleSeg's `train`, and evaluates in batches.

    python examples/paddleseg_random_scaling.py
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import paddle
import paddle.nn.functional as F
from paddleseg import transforms
from paddleseg.core import train
from paddleseg.datasets import Dataset
from paddleseg.models import PPHumanSegLite
from PIL import Image

import anybatch as ab

# After Normalize, 0 is the mid grey that PaddleSeg pads with. 255 is its ignore_index.
LAYOUTS = {"img": ab.Pad(fill=0), "label": ab.Pad(fill=255)}


def write_data(root, count=16, size=48):
    """Bright discs on noise. Labels are 0 and 1: a mask saved as 0 and 255 would be ignored by the loss."""
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:size, :size]
    for at in range(count):
        y, x = rng.integers(size // 4, 3 * size // 4, 2)
        label = ((rows - y) ** 2 + (columns - x) ** 2 < (size // 3) ** 2).astype("uint8")
        image = rng.integers(0, 100, (size, size, 3), dtype="uint8") + 150 * label[..., None]
        Image.fromarray(image).save(root / f"{at}.png")
        Image.fromarray(label).save(root / f"{at}_label.png")
    (root / "list.txt").write_text("".join(f"{at}.png {at}_label.png\n" for at in range(count)))


def open_dataset(root, mode, *steps):
    paths = {f"{mode}_path": str(root / "list.txt")}
    return Dataset(
        transforms=[*steps, transforms.Normalize()], dataset_root=str(root), num_classes=2, mode=mode, **paths
    )


def cross_entropy(logits, labels):
    """PaddleSeg 2.6's own CrossEntropyLoss does not run on Paddle 3.3, and its `train` wants shape [1]."""
    logits = logits.transpose([0, 2, 3, 1])
    return F.cross_entropy(logits, labels.astype("int64"), ignore_index=255).reshape([1])


def show_the_failure(dataset):
    """Inside Paddle's loader this error ends a thread, and the loop waits for ever."""
    try:
        for first in range(0, len(dataset), 4):
            np.stack([dataset[at]["img"] for at in range(first, first + 4)])
    except ValueError as error:
        print("stock loader:", error)


def train_in_a_loop(model, optimizer, dataset, epochs):
    loader = ab.paddle.DataLoader(dataset, batch_size=4, shuffle=True, layouts=LAYOUTS)
    model.train()
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            loss = cross_entropy(model(batch["img"])[0], batch["label"])
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")


def train_with_paddleseg(model, optimizer, dataset, save_dir):
    """`train` builds its own loader and takes no collate_fn, so the dataset brings the padding."""
    dataset = ab.paddle.Padded(dataset, LAYOUTS)
    losses = {"types": [cross_entropy], "coef": [1]}
    # `train` ends by counting FLOPs, which Paddle 3.3 cannot do with NumPy 2.4.
    with patch("paddle.flops"):
        train(model, dataset, optimizer=optimizer, save_dir=save_dir, iters=4, batch_size=4, losses=losses)
    print("paddleseg.core.train: done")


def mean_iou(model, dataset, batch_size):
    """mixing=0 batches equal shapes only. Nothing is padded, so the score is that of batch size 1."""
    model.eval()
    confusion = np.zeros(4, "int64")
    with paddle.no_grad():
        for batch in ab.paddle.DataLoader(dataset, batch_size=batch_size, bucket=True, mixing=0):
            predicted, label = model(batch["img"])[0].argmax(1).numpy(), batch["label"].numpy()[:, 0]
            confusion += np.bincount((2 * label + predicted)[label != 255], minlength=4)
    confusion = confusion.reshape(2, 2)
    return np.mean(confusion.diagonal() / (confusion.sum(0) + confusion.sum(1) - confusion.diagonal()))


def main():
    paddle.seed(0)
    np.random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_data(root)
        dataset = open_dataset(root, "train", transforms.ResizeStepScaling(0.75, 1.5, 0.25))
        show_the_failure(dataset)

        model = PPHumanSegLite(num_classes=2)
        optimizer = paddle.optimizer.Adam(0.003, parameters=model.parameters())
        train_in_a_loop(model, optimizer, dataset, epochs=9)
        train_with_paddleseg(model, optimizer, dataset, str(root / "output"))
        for batch_size in (1, 8):
            print(
                f"mIoU at batch size {batch_size}: {mean_iou(model, open_dataset(root, 'val'), batch_size):.4f}"
            )


if __name__ == "__main__":
    main()
