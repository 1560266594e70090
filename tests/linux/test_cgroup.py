import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.demo import tree
from exporter.linux import cgroup
from exporter.linux.files import Files

UID, CONTAINER = "0a1b2c3d-1111-2222-3333-444455556666", "ab" * 32


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"0::/kubepods.slice/kubepods-burstable.slice/"
            f"kubepods-burstable-pod{UID.replace('-', '_')}.slice/crio-{CONTAINER}.scope",
            (UID, CONTAINER, ""),
        ),
        (f"12:memory:/kubepods/besteffort/pod{UID}/{CONTAINER}\n0::/", (UID, CONTAINER, "")),
        (f"0::/../../burstable/pod{UID}/{CONTAINER}", (UID, CONTAINER, "")),
        (
            f"0::/../../kubepods-besteffort-pod{UID.replace('-', '_')}.slice/cri-containerd-{CONTAINER}.scope",
            (UID, CONTAINER, ""),
        ),
        (f"0::/system.slice/docker-{CONTAINER}.scope", ("", CONTAINER, "")),
        ("0::/system.slice/slurmstepd.scope/job_1009/step_batch/user/task_0", ("", "", "1009")),
        ("5:cpuset:/slurm_node7/uid_1000/job_42/step_0\n0::/", ("", "", "42")),
        ("0::/user.slice/user-1000.slice/job_5", ("", "", "")),
    ],
)
def test_cgroup_paths(text, expected):
    assert cgroup.membership(text) == cgroup.Membership(*expected)


@given(st.uuids(), st.sampled_from("-_"), st.text(alphabet="abc/.-:\n", max_size=30))
def test_a_pods_uid_is_found_among_any_other_lines(uid, separator, noise):
    assert cgroup.membership(noise) == cgroup.Membership()
    assert cgroup.membership(
        f"{noise}\n0::/kubepods/pod{str(uid).replace('-', separator)}/{CONTAINER}"
    ).pod_uid == str(uid)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000", "pod/box/memory.max": 512},
        ),
        (
            "4:cpu,cpuacct:/outside\n3:memory:/outside",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 75000,
                "cpu,cpuacct/cpu.cfs_period_us": 50000,
                "memory/memory.limit_in_bytes": 512,
            },
        ),
    ],
)
def test_container_limits_are_read_from_both_cgroup_versions(root, membership, files):
    tree.write(root, {"proc/self/cgroup": membership})
    tree.write(root / "sys/fs/cgroup", files)
    assert (cgroup.cpu_limit(Files(root)), cgroup.memory_limit(Files(root))) == (1.5, 512)
