"""The default thread count under a container's CPU quota, on made-up /proc and /sys folders."""

import sys

import pytest

import halfops
from halfops import _cpu_quota, _runtime

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="mount points are POSIX paths")
V2 = "30 24 0:26 {root} {top}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "31 24 0:27 {root} {top}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
OTHERS = [
    "24 1 8:1 / / rw - ext4 /dev/sda1 rw",
    "32 24 0:28 / {top}/cpuset rw - cgroup cgroup rw,cpuset",
]


@pytest.fixture
def process(tmp_path):
    """Makes the folder of a process with these groups, and the files of the groups."""

    def make(groups, files, root="/", mounts=(V1, V2)):
        top = tmp_path / "control groups"
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(text + "\n")
        escaped = {"top": str(top).replace(" ", r"\040"), "root": root.replace("\\", r"\134")}
        lines = [line.format(**escaped) + "\n" for line in [*OTHERS, *mounts]]
        (tmp_path / "mountinfo").write_text("".join(lines))
        (tmp_path / "cgroup").write_text(groups + "\n")
        return str(tmp_path)

    return make


def version_1(folder, quota, period=100_000):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": str(period)}


@pytest.mark.parametrize(
    ("text", "cores"),
    [
        ("200000 100000", 2),
        ("150000 100000", 2),
        ("1000 100000", 1),
        ("150000 50000", 3),
        *((text, None) for text in ["max 100000", "", "100000", "100000 0", "1 2 3", "a b"]),
    ],
)
def test_version_2(process, text, cores):
    assert _cpu_quota.cores_in_quota(process("0::/", {"unified/cpu.max": text})) == cores


@pytest.mark.parametrize(("quota", "cores"), [(250_000, 3), (-1, None)])
def test_version_1_beside_an_unused_version_2(process, quota, cores):
    files = version_1("cpu,cpuacct/job", quota) | version_1("cpuset/job", 1)
    files |= version_1("cpu,cpuacct/other", 1)
    groups = "4:cpu,cpuacct:/job\n3:cpuset:/other\n0::/"
    assert _cpu_quota.cores_in_quota(process(groups, files)) == cores


@pytest.mark.parametrize("tightest", ["", "pod", "pod/a:b c"])
def test_the_tightest_of_the_group_and_its_ancestors_counts(process, tightest):
    quotas = dict.fromkeys(["", "pod", "pod/a:b c"], 8) | {tightest: 3}
    quotas |= {"sibling": 1, "pod/a:b c/child": 1}
    files = {f"unified/{group}/cpu.max": f"{quota} 1" for group, quota in quotas.items()}
    for group, quota in quotas.items():
        files |= version_1(f"cpu,cpuacct/{group}", quota + 1, 1)
    assert _cpu_quota.cores_in_quota(process("0::/pod/a:b c", files)) == 3
    assert _cpu_quota.cores_in_quota(process("2:cpuacct,cpu:/pod/a:b c", files)) == 4


@pytest.mark.parametrize(
    ("group", "root", "cores"),
    [
        ("/docker/abc", "/docker/abc", 4),
        ("/docker/abc/inner", "/docker/abc", 2),
        (r"/a\x2db/inner", r"/a\x2db", 2),
        ("/docker/abcd", "/docker/abc", None),
        ("/../outside", "/", None),
    ],
)
def test_a_mount_of_part_of_the_hierarchy(process, group, root, cores):
    files = version_1("cpu,cpuacct", 400_000) | version_1("cpu,cpuacct/inner", 200_000)
    assert _cpu_quota.cores_in_quota(process(f"1:cpu,cpuacct:{group}", files, root)) == cores


def test_no_control_groups(process, tmp_path):
    assert _cpu_quota.cores_in_quota(str(tmp_path / "missing")) is None
    files = {"unified/cpu.max": "1 1"}
    assert _cpu_quota.cores_in_quota(process("0::/", files, mounts=[" - cgroup2"])) is None
    assert _cpu_quota.cores_in_quota(process("nonsense", files)) is None


@pytest.mark.parametrize(
    ("text", "variables", "expected"),
    [
        ("3 1", {}, 3),
        ("99 1", {}, 8),
        ("max 1", {}, 8),
        ("3 1", {"OMP_NUM_THREADS": "5"}, 5),
        ("3 1", {"HALFOPS_NUM_THREADS": "6"}, 6),
    ],
)
def test_the_quota_only_lowers_the_default(process, monkeypatch, text, variables, expected):
    folder = process("0::/", {"unified/cpu.max": text})
    monkeypatch.setattr(_runtime, "cores_in_quota", lambda: _cpu_quota.cores_in_quota(folder))
    for name in "HALFOPS_NUM_THREADS", "OMP_NUM_THREADS":
        monkeypatch.setenv(name, variables.get(name, ""))
    halfops.set_num_threads(8)  # As if there were eight cores.
    _runtime.apply_environment()
    assert halfops.get_num_threads() == expected
