"""The cores and the memory that this process may use, inside a container's limits."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    count = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1
    with suppress(OSError, ValueError):  # no container, or the limit is "max"
        quota, period = (CGROUP / "cpu.max").read_text().split()
        return min(count, math.ceil(int(quota) / int(period)))
    return count


def memory_bytes() -> float:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    with suppress(OSError, ValueError):
        return min(total, int((CGROUP / "memory.max").read_text()))
    return total
