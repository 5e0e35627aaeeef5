"""`anybatch plan` finds the table in a CSV file, or names what stands in the way."""

import json

import pytest

from anybatch._cli import main


@pytest.fixture
def plan(tmp_path, capsys):
    def run(text):
        (tmp_path / "sizes.csv").write_text(text)
        code = main(["plan", str(tmp_path / "sizes.csv"), "--json", "--batch-size", "2"])
        output, errors = capsys.readouterr()
        return errors if code else json.loads(output)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "width,height\n640,427\n352,230\n",
        "Photos,\n,\n427,640\n230,352\n",
        "Photos\t\n\t\n427\t640\n230\t352\n",
        "sep=,\n427,640\n230,352\n",
        "# Exported: 2024-05-01\n# Source: camera\n427,640\n230,352\n",
        "```csv\n427,640\n230,352\n```\n",
        "# height width\n427 640\n# 1 2\n230 352\n",
        "0,1\n427,640\n230,352\n",
        ",0,1\n0,427,640\n1,230,352\n",
        "id,height,width\n,px,px\n1,427,640\n2,230,352\n",
        "Photos\n\n427 640\n230 352\n",
        "Photos\n427;640\n230;352\n",
        "height width\n427 640\n230 352\nExported by hand\n",
        "height,width\nmm,mm\n427,640\n230,352\n",
        "caption,h,w\nthe 'big' one,427,640\n\"a, b; c\",230,352\n",
        "2024\nid,height,width\n1,427,640\n2,230,352\n",
    ],
)
def test_the_table_is_found(plan, text):
    content = plan(text)
    assert (content["samples"], *content["fields"].values()) == (2, [[230, 427], [352, 640]])


def test_the_order_of_the_columns_changes_nothing(plan):
    assert str(plan("source,target\n3,9\n5,1\n")["plans"]) == str(plan("target,source\n9,3\n1,5\n")["plans"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("inf;640\n230;352\n428;640\n", "line 1: column 1 is 'inf'"),
        (",640\n230,352\n428,640\n", "line 1: column 1 is empty"),
        ("a.jpg,4,6\nb.jpg,5,6\nname,h,w\nc.jpg,7,8\n", "line 3"),
        ("frames\ninf\n3\n", "line 2: frames is 'inf'"),
        ("frames\nabout 120\n3\n", "line 2"),
        ("length,length\n3,4\n", "several columns named 'length'"),
        ("Photo sizes\n427,640\n230,352\n", "If the comma separates columns"),
    ],
)
def test_no_row_and_no_column_is_lost_in_silence(plan, text, words):
    assert words in plan(text)
