"""Folders of videos, written and read by PyAV."""

import subprocess
import sys

import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import batches, faults, only, picture, save
from tests.support import data_path, need

av = need("av")


def write(file, frames=12, height=32, codec="mpeg4", **options):
    file.parent.mkdir(exist_ok=True)
    noise = np.random.default_rng(frames).integers(0, 256, (frames, height, 48, 3), np.uint8)
    with av.open(str(file), "w", options=options) as container:
        stream = container.add_stream(codec, rate=25)
        stream.height, stream.width, stream.pix_fmt = height, 48, "yuv420p"
        for pixels in noise:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return file


def test_lengths_and_sizes_that_differ_are_no_fault(tmp_path):
    for at in range(10):
        write(tmp_path / "a class" / f"{at}.mp4", frames=17 - (at == 3), height=40 if at == 3 else 32)
    save(picture(), tmp_path / "cover.png")
    report = ab.doctor(tmp_path, framework="numpy")
    assert (report.ok, report.fields[0].axes) == (True, ((16, 17), (32, 40), (48, 48), (3, 3)))
    assert report.skipped[-1].files == (str(tmp_path / "cover.png"),)
    clips = [{"video": np.ones((frames, 32, 48, 3), np.uint8)} for frames in (16, 17)]
    (batch,) = batches(report.loader, clips)
    assert batch["video_mask"].sum() == 33 * 32


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", {}),
        ("a.AVI", {}),
        ("a.flv", {"codec": "flv"}),
    ],
)
def test_a_clip_that_is_cut_short_is_named(tmp_path, name, options):
    whole = write(tmp_path / name, **options).read_bytes()
    for share in (0, 50, 90):
        (tmp_path / f"cut {share} {name}").write_bytes(whole[: len(whole) * share // 100])
    report = ab.doctor(tmp_path)
    assert faults(report) == [("unreadable", "", (1, 2, 3))]
    assert report.findings[0].files[1] == str(tmp_path / f"cut 50 {name}")


def test_damage_inside_needs_decoding(tmp_path):
    content = bytearray(write(tmp_path / "a.mp4").read_bytes())
    middle = len(content) // 2
    content[middle : middle + 600] = bytes(600)
    (tmp_path / "b.mp4").write_bytes(content)
    assert "decode=True" in ab.doctor(tmp_path).skipped[0].message
    assert faults(ab.doctor(tmp_path, decode=True)) == [("unreadable", "", (1,))]


def test_a_size_that_changes_inside_a_clip(tmp_path):
    parts = [
        write(tmp_path / "part.mpg", height=height, codec="mpeg2video").read_bytes() for height in (32, 48)
    ]
    (tmp_path / "part.mpg").write_bytes(b"".join(parts))
    assert "32 x 48 to 48 x 48" in only(ab.doctor(tmp_path / "part.mpg", decode=True), "size").seen[0]


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.mp4")
    (tmp_path / "b.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    assert faults(ab.doctor("*.mp4")) == [("unreadable", "", (1,))]


def test_real_clips():
    report = ab.doctor(data_path("video"))
    assert (report.ok, report.read, report.fields[0].axes[0]) == (True, 7, (49, 332))


def test_workers_read_videos_after_this_process_has(tmp_path):
    for at in range(4):
        write(tmp_path / f"{at}.mp4", frames=2)
    script = (
        "import anybatch as ab\n"
        "for workers in (0, 2):\n"
        f"    assert ab.doctor({str(tmp_path)!r}, num_workers=workers).ok\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
