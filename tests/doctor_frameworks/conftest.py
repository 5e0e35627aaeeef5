import os
import random

import numpy as np
import pytest

# Albumentations otherwise asks the network for its latest version when it is imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == __package__.rpartition(".")[2]:
            for category in ("DeprecationWarning", "FutureWarning"):
                item.add_marker(pytest.mark.filterwarnings(f"ignore::{category}"))


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
