import json

import pytest

from tests.support import data_path, need


@pytest.fixture(scope="session")
def coco():
    """The folder of real images, and its ground truth in pycocotools."""
    folder = data_path("coco")
    truth = need("pycocotools.coco").COCO()
    truth.dataset = json.loads((folder / "instances.json").read_text())
    truth.createIndex()
    return folder / "images", truth
