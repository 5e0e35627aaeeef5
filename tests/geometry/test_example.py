import ast
import re
import runpy

from anybatch.geometry import resized_size
from tests.support import ROOT, need

need("torchvision")


def test_faster_rcnn_trains_on_undistorted_batches(coco, capsys):
    folder, truth = coco
    main = runpy.run_path(str(ROOT / "examples" / "train_faster_rcnn.py"))["main"]
    main(
        [
            str(folder),
            str(folder.parent / "instances.json"),
            "--batch-size=2",
            "--steps=6",
            "--eval-batches=1",
        ]
    )
    output = capsys.readouterr().out
    losses, shapes = zip(*re.findall(r"loss (\S+) on (.*)", output))
    assert float(losses[-1]) < float(losses[0])
    true = {resized_size((i["height"], i["width"]), short=600, long=1024) for i in truth.imgs.values()}
    for batch in map(ast.literal_eval, shapes):
        assert len(batch) == 2
        assert set(batch) <= true
    assert "Average Precision" in output
