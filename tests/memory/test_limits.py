import pytest

from densenet_efficient._device import _cgroup_limits

UNLIMITED = str(2**63 - 4096)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": "1000"}),
        ("0::/a.slice/job/step", {"a.slice/job/memory.max": "1000", "a.slice/memory.max": "max"}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job",
            {
                "memory/slurm/job/memory.limit_in_bytes": "1000",
                "memory/other/memory.limit_in_bytes": "5",
                "memory/memory.limit_in_bytes": UNLIMITED,
            },
        ),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": "1000"}),
    ],
    ids=["container", "systemd", "slurm on version 1", "container on version 1"],
)
def test_the_limit_of_a_cgroup(tmp_path, groups, files):
    assert not list(_cgroup_limits(tmp_path))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(_cgroup_limits(tmp_path)) == 1000
