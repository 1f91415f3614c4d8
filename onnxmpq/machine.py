"""The cores and the memory that this process may use, inside a container's limits."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    count = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1
    limit = _limit("cpu.max") or _limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(count, math.ceil(limit[0] / limit[1])) if limit else count


def memory_bytes() -> float:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    return min([total, *_limit("memory.max"), *_limit("memory/memory.limit_in_bytes")])


def _limit(*files: str) -> list[int]:
    """The numbers in these files of cgroup v2 or v1. Empty outside a container, or for a limit of "max" or -1."""
    with suppress(OSError):
        words = [word for file in files for word in (CGROUP / file).read_text().split()]
        if all(map(str.isdecimal, words)):
            return list(map(int, words))
    return []
