import re
import runpy

import pytest

from tests.support import ROOT, need

need("keras")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")
def test_a_keras_detector_trains_on_batches(coco, capsys):
    folder, _ = coco
    main = runpy.run_path(str(ROOT / "examples" / "train_keras_detector.py"))["main"]
    options = "--batch-size=2 --epochs=2 --steps=5 --eval-batches=1"
    main([str(folder), str(folder.parent / "instances.json"), *options.split()])
    output = capsys.readouterr().out
    first, last = map(float, re.findall(r"loss: (\S+)", output))
    assert last < first
    assert "evaluated a batch of shape (2, " in output
    assert "Average Precision" in output
