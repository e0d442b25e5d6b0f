import platform
import subprocess
import sys

import pytest


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has arenas")
def test_opening_a_data_set_leaves_one_malloc_arena(walks):
    def arenas(opening):
        program = f"{opening}(Path(sys.argv[1])); ctypes.CDLL(None).malloc_stats()"
        command = [sys.executable, "-c", f"import ctypes, sys; from pathlib import Path; {program}", walks.path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stderr.count("Arena ")

    assert arenas("from vmmoe_jax.api import _dataset; _dataset") == 1
    assert arenas("from data_prep.dataset import Dataset; Dataset") > 1
