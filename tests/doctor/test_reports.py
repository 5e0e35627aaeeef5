import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from anybatch._doctor import KINDS
from tests.doctor.support import Made, classes, examine, loaded, picture
from tests.support import ROOT, need, run_python

AWKWARD = '<script>alert("1")</script>\n\x1b[2J\'; raise SystemExit #'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def having(self, name, value):
        return [attributes for _, attributes in self.tags if attributes.get(name) == value]


def photographs(key="image"):
    def make(index):
        size = 16 + index, 60 - index
        return {
            key: picture(*size, "L" if index == 3 else "RGB"),
            "label": classes(*size),
            f"{key}s": [1] * index,
        }

    dataset = Made(24, make)
    dataset.files = [f"{key.replace(chr(10), '')}{index}.jpg" for index in range(24)]
    return dataset


def test_json_has_a_version_and_every_index():
    content = json.loads(examine(photographs()).to_json())
    assert (
        " ".join(content)
        == "version ok name read total stopped findings fields costs faulty loader checked skipped"
    )
    assert (content["version"], content["ok"], content["faulty"]) == (1, False, [3])
    finding = content["findings"][0]
    assert " ".join(finding) == "kind severity path message indices files seen details advice fix split"
    assert (finding["kind"], finding["indices"], finding["files"]) == ("channels", [3], ["image3.jpg"])


def test_the_page_is_self_contained_and_puts_findings_first():
    need("jinja2")
    report = examine(photographs())
    page = Page(report.to_html())
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")
    ]
    assert links
    assert all(link.startswith("data:image/") for link in links)
    assert page.having("alt", "Sample 3")
    assert page.having("class", "corner")
    assert len(page.having("class", "tiles")) == 2
    order = [
        page.text.index(title) for title in ("Findings", "Sizes of", "What batching costs", "The loader call")
    ]
    assert order == sorted(order)
    assert report.loader in page.text
    assert "html" not in {tag for tag, _ in Page(report._repr_html_()).tags}


@pytest.mark.parametrize(
    "dataset",
    [
        [np.ones(n) for n in range(40)],
        [{"frames": np.ones((1, 3, n, 10, 10))} for n in (9, 21, 37)],
        [{"image": np.full((n, 9, 9, 3), np.nan)} for n in (9, 21, 37)],
        [np.ones((n, 0)) for n in (1, 2)],
        [None],
        ["text"],
    ],
)
def test_any_dataset_has_a_page(dataset):
    need("jinja2")
    report = examine(dataset)
    assert report._coverage() in Page(report.to_html()).text


def test_the_map_of_sizes_counts_every_sample_in_cells_that_do_not_overlap():
    need("jinja2")
    rng = np.random.default_rng(0)
    sizes = [(480, 640)] * 600 + [(int(n), 640) for n in rng.integers(200, 640, 399)] + [(1500, 1900)]
    html = examine([{"image": np.broadcast_to(np.uint8(0), (*size, 3))} for size in sizes]).to_html()
    cells = re.findall(r'<rect class="cell shade(\d)" x="(.*?)" y="(.*?)".*?: ([\d,]+)</title>', html)
    assert len({(x, y) for _, x, y, _ in cells}) == len(cells) < 40
    assert sum(int(count) for *_, count in cells) == 999
    assert [int(count) > 600 for shade, *_, count in cells if shade == "4"] == [True]
    assert "Beyond the axes: 1, up to 1500 \xd7 1900" in html


def test_names_and_keys_stay_text():
    need("jinja2")
    dataset = photographs(AWKWARD)
    report = examine(dataset)
    page = Page(report.to_html())
    assert "script" not in {tag for tag, _ in page.tags}
    assert '<script>alert("1")</script>' in page.text
    assert "\x1b" not in str(report)
    pasted = str(report).partition("The loader call for this dataset:")[2]
    assert loaded(pasted, dataset, "label") == 23


def test_the_text_stays_short_however_much_is_wrong():
    report = examine([{f"key{at}": np.full(1, np.nan) for at in range(200)}] * 30)
    assert len(report.findings) == 200
    assert len(str(report).splitlines()) < 200


def test_the_text_needs_no_extra_and_loads_no_framework():
    program = """
import sys
sys.modules.update(dict.fromkeys(["PIL", "jinja2", "matplotlib", "torch", "paddle", "tensorflow", "jax"]))
import numpy as np, anybatch as ab
dataset = [np.ones((3 if index else 1, 9 + index, 9)) for index in range(9)]
report = ab.doctor(dataset)
print(report)
exec(report.loader)
assert sum(map(len, loader)) == 8 and report._repr_html_() is None
try:
    report.to_html()
except ModuleNotFoundError as error:
    print(error)
"""
    output = run_python(["-c", program]).stdout
    assert "ERROR [channels]" in output
    assert "pip install jinja2" in output


def test_the_manual_lists_every_kind_of_finding():
    page = (ROOT / "docs" / "doctor.md").read_text("utf-8")
    first_cells = re.findall(r"^\| (.+?) \| (?:error|warning|note) \|", page, re.MULTILINE)
    assert sorted(re.findall(r"`(.+?)`", " ".join(first_cells))) == sorted(KINDS)
