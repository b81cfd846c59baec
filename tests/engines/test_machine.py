"""The defaults follow the cores and the memory that the process may use."""

import os

import pytest

import shardtool
from shardtool.engines import machine
from shardtool.resharding import command
from tests.support.data import make_source

GB = 10**9


@pytest.fixture
def large_machine(tmp_path, monkeypatch):
    """192 cores and 1,000 GB. Call it with the text of /proc/self/cgroup and the cgroups' files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(192))
    real = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: {"SC_PHYS_PAGES": GB, "SC_PAGE_SIZE": 1000}.get(name) or real(name))
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cgroups")

    def confine(memberships, files):
        (tmp_path / "memberships").write_text(memberships)
        for name, text in files.items():
            (tmp_path / "cgroups" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroups" / name).write_text(f"{text}\n")

    return confine


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, (192, 1000 * GB)),
        ("0::/\n", {"cpu.max": "250000 100000", "memory.max": 8 * GB, "memory.high": "max"}, (3, 8 * GB)),
        ("0::/job/step\n", {"job/cpu.max": "400000 100000", "job/step/memory.high": GB}, (4, GB)),
        (
            "4:cpu,cpuacct:/docker/hidden\n3:memory:/job\n1:name=systemd:/\n",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 50000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 2 * GB,
            },
            (1, 2 * GB),
        ),
        ("2:cpu:/\n", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, (192, 1000 * GB)),
    ],
)
def test_the_tightest_cgroup_counts(large_machine, memberships, files, expected):
    large_machine(memberships, files)
    assert (machine.cores(), machine.memory()) == expected


@pytest.mark.parametrize(
    ("files", "options", "jobs"),
    [
        ({}, {}, 192),
        ({"cpu.max": "1600000 100000"}, {}, 16),
        ({"memory.max": 8 * GB}, {}, 20),
        ({"memory.max": GB // 2}, {}, 1),
        ({}, {"memory": "1GB"}, 5),
        ({}, {"jobs": 12}, 12),
    ],
)
def test_reshard_takes_as_many_jobs_as_fit(large_machine, tmp_path, monkeypatch, files, options, jobs):
    large_machine("0::/\n", files)
    asked, open_engine = [], command.open_engine
    monkeypatch.setattr("shardtool.sources.survey._WORTH_PROCESSES", 0)
    monkeypatch.setattr(command, "open_engine", lambda name, jobs: asked.append(jobs) or open_engine(name, 1))
    shardtool.reshard(make_source(tmp_path / "raw", [9]), tmp_path / "even", world_size=1, **options)
    assert asked == [jobs]
