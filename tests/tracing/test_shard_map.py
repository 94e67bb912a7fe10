"""Integrals and their gradients inside the caller's `jax.shard_map`, with its default checks."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.compile_bound


def test_integrals_inside_shard_map():
    script = Path(__file__).with_name("shard_map_job.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
