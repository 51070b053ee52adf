"""Freed memory stays in the process inside the block, and goes back to the system after it."""

import json
import os
import platform
import subprocess
import sys

import pytest

# `malloc`'s settings last as long as the process, so this has one of its own.
SCRIPT = """
import psutil
from shoal.util.heap import keeping_freed_memory

def held_mib():
    return (psutil.Process().memory_info().rss - before) >> 20

def use_200_mib():
    return len([b"x" * (4 << 20) for _ in range(50)])

before = psutil.Process().memory_info().rss
with keeping_freed_memory(200 << 20):
    use_200_mib()
    inside = held_mib()
after = held_mib()
use_200_mib()
print([inside, after, held_mib()])
"""

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc")


def held_mib(**settings):
    command = [sys.executable, "-c", SCRIPT]
    return json.loads(subprocess.check_output(command, env=os.environ | settings, timeout=120))


def test_freed_memory_is_kept_only_inside_the_block():
    inside, after, later = held_mib()
    assert inside >= 190
    assert after < 20
    assert later < 80


def test_a_users_own_setting_stands():
    assert max(held_mib(MALLOC_TRIM_THRESHOLD_="131072")) < 20
