import re
import runpy

from tests.support import ROOT, need

need("tensorflow")


def test_the_example_shows_the_stock_failure_and_our_batches(capsys):
    runpy.run_path(str(ROOT / "examples" / "tensorflow_aspect_resize.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"Dataset\.batch fails: .*\[600,750,3\]", printed)
    assert "[901,600,3]" in printed
    assert sorted(re.findall(r"\d", "".join(re.findall(r"for images (.*)", printed)))) == list("01234567")
    ours, square = map(int, re.search(r"Real pixels: (\d+)%, against (\d+)%", printed).groups())
    assert ours > 80 > 50 > square
    assert "12 boxes restored to within 0.00 pixels" in printed
