"""Memory limits, read from folders laid out as Linux lays out /proc and /sys."""

from functools import partial
from math import inf

import numpy as np
import pytest

import anybatch as ab
from anybatch._collate import _write
from anybatch._collate._memory_limit import cgroup_limit, memory_limit

GB = 10**9
UNLIMITED = 9223372036854771712
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


def v1_mount(top="/", at=V1, controllers="memory"):
    return f"40 36 0:36 {top} /{at} rw,nosuid shared:17 - cgroup cgroup rw,{controllers}"


def v2_mount(top="/", at=V2):
    return f"46 36 0:42 {top} /{at} rw,relatime - cgroup2 cgroup2 rw,nsdelegate"


def build(root, groups, mounts, files):
    """`groups` or `mounts` of None leaves that file out."""
    files = dict(files)
    if groups is not None:
        files["proc/self/cgroup"] = "\n".join(groups)
    if mounts is not None:
        files["proc/self/mountinfo"] = "\n".join(["22 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts])
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


LIMITED_TO_2_GB = {
    "v1, own group": (
        ["5:cpu,cpuacct:/other", "4:memory:/job", "0::/"],
        [v1_mount()],
        {
            f"{V1}/memory.limit_in_bytes": UNLIMITED,
            f"{V1}/job/memory.limit_in_bytes": 2 * GB,
            f"{V1}/other/memory.limit_in_bytes": GB,
        },
    ),
    "v1, Slurm job above the step": (
        ["4:memory:/slurm/job_7/step_0"],
        [v1_mount()],
        {
            f"{V1}/slurm/memory.limit_in_bytes": 8 * GB,
            f"{V1}/slurm/job_7/memory.limit_in_bytes": 2 * GB,
            f"{V1}/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED,
        },
    ),
    "v1, a parent that does not limit its children": (
        ["4:memory:/a/b"],
        [v1_mount()],
        {
            f"{V1}/a/memory.limit_in_bytes": GB,
            f"{V1}/a/memory.use_hierarchy": 0,
            f"{V1}/a/b/memory.limit_in_bytes": 2 * GB,
            f"{V1}/a/b/memory.use_hierarchy": 0,
        },
    ),
    "v1, container": (
        ["4:memory:/docker/abc"],
        [v1_mount(top="/docker/abc")],
        {f"{V1}/memory.limit_in_bytes": 2 * GB, f"{V1}/docker/memory.limit_in_bytes": GB},
    ),
    "v1, container in a pod that it cannot see": (
        ["4:memory:/pod/abc"],
        [v1_mount(top="/pod/abc")],
        {
            f"{V1}/memory.limit_in_bytes": UNLIMITED,
            f"{V1}/memory.stat": f"cache 4096\nhierarchical_memory_limit {2 * GB}\nrss 8192",
        },
    ),
    "v1, mounted elsewhere with another controller": (
        ["4:cpu,memory:/job"],
        [v1_mount(at="cgroup", controllers="cpu,memory")],
        {"cgroup/job/memory.limit_in_bytes": 2 * GB},
    ),
    "v1 beside a v2 with no controllers": (
        ["4:memory:/job", "0::/job"],
        [v2_mount(at="sys/fs/cgroup/unified"), v1_mount()],
        {f"{V1}/job/memory.limit_in_bytes": 2 * GB},
    ),
    "v1, no table of mounts": (["4:memory:/docker/abc"], None, {f"{V1}/memory.limit_in_bytes": 2 * GB}),
    "v2, container": (["0::/"], [v2_mount()], {f"{V2}/memory.max": 2 * GB}),
    "v2, systemd slice above the service": (
        ["0::/ml.slice/train:1.service"],
        [v2_mount()],
        {f"{V2}/ml.slice/memory.max": 2 * GB, f"{V2}/ml.slice/train:1.service/memory.max": "max"},
    ),
    "v2, own group below the top of the mount": (
        ["0::/my\\x2dpod/a b/job"],
        [v2_mount(top="/my\\134x2dpod/a\\040b")],
        {f"{V2}/memory.max": 4 * GB, f"{V2}/job/memory.max": 2 * GB},
    ),
    "v2, no proc": (None, None, {f"{V2}/memory.max": 2 * GB}),
}

NOT_LIMITED = {
    "not Linux": (None, None, {}),
    "v1": (["4:memory:/"], [v1_mount()], {f"{V1}/memory.limit_in_bytes": UNLIMITED}),
    "v2": (["0::/job"], [v2_mount()], {f"{V2}/job/memory.max": "max", f"{V2}/other/memory.max": GB}),
    "a mount of another group": (["0::/job_12"], [v2_mount(top="/job_1")], {f"{V2}/memory.max": GB}),
    "moved out of the container's group": (["0::/../job"], [v2_mount()], {f"{V2}/memory.max": GB}),
    "garbled": (["nonsense", "0::/"], ["", "- cgroup2", v2_mount()], {f"{V2}/memory.max": ""}),
    "unreadable": (["0::/"], [v2_mount()], {f"{V2}/memory.max/folder": GB}),
}


@pytest.mark.parametrize("name", LIMITED_TO_2_GB)
def test_the_least_limit_that_applies_is_found(tmp_path, name):
    assert cgroup_limit(build(tmp_path, *LIMITED_TO_2_GB[name])) == 2 * GB


@pytest.mark.parametrize("name", NOT_LIMITED)
def test_no_limit_is_invented(tmp_path, name):
    assert cgroup_limit(build(tmp_path, *NOT_LIMITED[name])) == inf


def test_a_limit_above_the_memory_of_the_machine_does_not_raise_it(tmp_path):
    generous = build(tmp_path / "generous", ["0::/"], [v2_mount()], {f"{V2}/memory.max": 1 << 60})
    assert memory_limit(generous) == min(memory_limit(tmp_path / "empty"), 1 << 60)


def test_a_batch_above_the_limit_of_its_group_is_refused(tmp_path, monkeypatch):
    root = build(tmp_path, ["4:memory:/job"], [v1_mount()], {f"{V1}/job/memory.limit_in_bytes": 200_000_000})
    monkeypatch.setattr(_write, "memory_limit", partial(memory_limit, root))
    samples = [np.ones((1, 7000), "float32"), np.ones((7001, 5), "float32")]
    with pytest.raises(ab.BatchError, match=r"would take 0\.4 GB, and there are 0\.2 GB of memory"):
        ab.collate(samples)
