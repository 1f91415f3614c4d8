"""The cores and the memory that this process may use, inside the limits of a container, a service or a batch job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    count = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1
    quotas = *_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([count, *(math.ceil(quota / period) for quota, period in quotas)])


def memory_bytes() -> float:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    limits = *_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")
    return min([total, *(limit for (limit,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, of this process's cgroup and of each above it that sets a limit.

    `controller` is empty for cgroup v2. A container may see only the top one, which is then its own.
    """
    own = _own_group(controller)
    for group in own, *own.parents:
        with suppress(OSError):
            words = [word for file in files for word in (CGROUP / controller / group / file).read_text().split()]
            if words and all(map(str.isdecimal, words)):  # no limit is "max" or -1
                yield list(map(int, words))


def _own_group(controller: str) -> PurePosixPath:
    with suppress(OSError):
        for line in os.fsdecode(MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return PurePosixPath(path.lstrip("/"))
    return PurePosixPath()
