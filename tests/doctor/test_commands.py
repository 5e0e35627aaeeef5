import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import anybatch as ab
from anybatch._cli import main
from tests.doctor.support import picture, save
from tests.support import data_path, need

SCRIPT = """
import argparse, time
import numpy as np

argparse.ArgumentParser().parse_args()
print("loading annotations")
healthy = [np.ones(n) for n in range(1, 9)]

def faulty():
    return [*healthy, np.full(3, np.nan)]

def needs(root):
    pass

def fails():
    raise KeyError("root")

class Slow:
    def __len__(self):
        return 3000

    def __getitem__(self, index):
        if index == 400:
            print("well under way", flush=True)
        time.sleep(0.05 * (index > 400))
        return np.ones(3)
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in a folder with `patient.py`, and returns the exit code, the output and the errors."""
    (tmp_path / "patient.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
    sys.modules.pop("patient", None)


@pytest.mark.parametrize("home", ["patient", "patient.py"])
def test_exit_codes_and_clean_json(command, home):
    code, output, errors = command("doctor", f"{home}:healthy", "--json")
    assert (code, json.loads(output)["read"], errors) == (0, 8, "loading annotations\n")
    code, output, _ = command("doctor", f"{home}:faulty")
    assert code == 1
    assert "WARNING [nan]" in output
    assert command("doctor", f"{home}:faulty", "--allow", "nan")[0] == 0
    assert command("doctor", f"{home}:faulty", "--limit", 8)[0] == 0


def test_folders_and_the_page(command, tmp_path):
    need("jinja2")
    for folder, mode in (("a", "RGB"), ("b", "L")):
        save(picture(mode=mode), tmp_path / folder / "1.png")
    assert command("doctor", "a", "b", "--html", "report.html", "--framework", "paddle")[0] == 0
    assert "anybatch.paddle" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("doctor absent.module:x", "no module 'absent.module'"),
        ("doctor absent.py:x", "no file absent.py"),
        ("doctor patient:helthy", "Did you mean 'healthy'"),
        ("doctor patient.py", "patient.py:dataset"),
        ("doctor patient:needs", "takes no arguments"),
        ("doctor patient:fails", "KeyError: 'root'"),
        ("doctor patient:time", "got module"),
        ("doctor patient:", "package.module:name"),
        ("doctor patient:healthy --html absent/page.html", "Cannot write"),
        ("doctor .", "no images under"),
        ("plan absent.csv", "no file or folder"),
        ("plan .", "no images under"),
        ("plan patient.py --columns height", "no column"),
    ],
)
def test_bad_input_gets_a_message_and_code_2(command, arguments, words):
    code, output, errors = command(*arguments.split())
    assert (code, output) == (2, "")
    assert words in errors


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_prints_the_report_so_far(command, workers):
    arguments = [
        sys.executable,
        "-m",
        "anybatch",
        "doctor",
        "patient:Slow",
        "--json",
        "--num-workers",
        str(workers),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def listen():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(arguments, start_new_session=True, preexec_fn=listen, **pipes) as process:
        try:
            assert any("under way" in line for line in process.stderr)
            os.killpg(process.pid, signal.SIGINT)
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, errors) == (130, "")
    assert 0 < json.loads(output)["read"] < 3000


def planned(command, *arguments):
    code, output, errors = command("plan", *arguments, "--json")
    assert code == 0, errors
    return json.loads(output)


def test_plan_reports_what_the_sampler_does(command):
    file = data_path("shapes/coco_val2017.csv")
    content = planned(
        command, file, "--batch-size", 16, "--budget", "4e6", "--max-shapes", 3, "--multiple-of", 32
    )
    sizes = np.loadtxt(file, int, delimiter=",", skiprows=1)[:, :2]
    assert (content["version"], content["samples"], len(content["plans"])) == (1, 5000, 5)
    for plan in content["plans"][1:]:
        options = {name: value for name, value in plan["options"].items() if name != "planned"}
        stats = ab.BatchSampler(sizes, multiple_of=32, **options).stats()
        assert (plan["padding"], plan["distinct_shapes"]) == (stats.padding, stats.distinct_shapes)
        assert plan["padding"] < content["plans"][0]["padding"]
    code, _, errors = command("plan", file, "--budget", 100)
    assert code == 2
    assert "budget=100" in errors


def test_plan_reads_every_kind_of_input_alike(command, tmp_path):
    sizes = [(30, 40), (40, 30), (20, 1200)]
    np.save("a.npy", sizes)
    ab.save_sizes(sizes, "a.npz")
    images = [{"id": at, "height": h, "width": w} for at, (h, w) in enumerate(sizes)]
    (tmp_path / "a.json").write_text(json.dumps({"images": images}), "utf-8-sig")
    for at, size in enumerate(sizes):
        save(picture(*size), tmp_path / "photos" / f"{at}.png")
    (tmp_path / "photos" / "broken.png").touch()
    first, *others = (planned(command, name) for name in ("a.npy", "a.npz", "a.json", "photos"))
    assert all(other["plans"] == first["plans"] for other in others)
    assert "broken.png" in others[-1]["remarks"][0]
    assert "max_shapes=4" in command("plan", "a.npy")[1]


@pytest.mark.parametrize(
    "text",
    [
        "height,width\n30,40\n20,1200\n",
        "Photo report,\n,\nheight,width\n30,40\n,\n20,1200\n,\n",
        "30 40\n20   1200",
        "\ufeffHeight (px);WIDTH\r\n30;40,0\r\n;\r\n20;1 200\r\n",
        "Sizes of the photos, 2024\n\nid\tfile\theight\twidth\n7\ta b.jpg\t30\t40\n8\tc.jpg\t20.0\t1.2e3\n",
        "Export,2024\nheight,width\n30,40\nheight,width\n20,1200\n\nExported by hand\n",
        ",height,width,objects\n0,30,40,1\n1,20,1200,\nTotal,50,1240,1\n",
    ],
)
def test_plan_reads_a_csv_as_people_save_it(command, tmp_path, text):
    (tmp_path / "sizes.csv").write_bytes(text.encode())
    content = planned(command, "sizes.csv")
    assert (content["samples"], *content["fields"].values()) == (2, [[20, 30], [40, 1200]])


def test_plan_takes_other_columns_as_fields_unless_told(command, tmp_path):
    (tmp_path / "sizes.csv").write_text("id,source,target\n1,3,4\n2,5,6\n")
    assert planned(command, "sizes.csv")["plans"][0]["largest_elements"] == 2 * (5 + 6)
    assert (
        planned(command, "sizes.csv", "--columns", "source,Target")["plans"][0]["largest_elements"]
        == 2 * 5 * 6
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no rows of numbers"),
        (b"seconds\n1.5\n", "line 2: seconds is '1.5'"),
        (b"frames\n3\n1.000\n", "thousands or a fraction"),
        (b"frames\n3\n1,200\n", "line 3"),
        (b"frames\nn/a\n3\n", "line 2"),
        (b"height,width\n3,4\n5,\n", "line 3: width is empty"),
        (b"height,width\n3,4\n-5,2\n", "whole number from 0"),
        (b"id\n1\n", "--columns"),
        ("height\n3\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_plan_names_what_is_wrong_with_a_csv(command, tmp_path, content, words):
    (tmp_path / "sizes.csv").write_bytes(content)
    code, _, errors = command("plan", "sizes.csv")
    assert code == 2
    assert words in errors


@pytest.mark.parametrize(("arguments", "last"), [((), "scikit-image"), (("coco",), "pycocotools")])
def test_the_demo_names_all_missing_packages_in_one_command(command, monkeypatch, arguments, last):
    installed = {"torch", "PIL"}
    monkeypatch.setattr("anybatch._cli._demo.find_spec", lambda name: name if name in installed else None)
    code, _, errors = command("demo", *arguments)
    assert code == 2
    assert errors.endswith(f"\n  pip install torchvision {last}\n")
