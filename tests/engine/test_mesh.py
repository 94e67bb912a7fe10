"""Several devices and several processes give the single-device result."""

import socket
import subprocess
import sys

import pytest

from tests.support.reference_models import ROOT

pytestmark = pytest.mark.compile_bound


def run_jobs_concurrently(*jobs):
    # The number of devices is fixed when JAX starts, so each job is a separate process.
    processes = [
        subprocess.Popen(
            [sys.executable, "-W", "error", "-m", "tests.engine.mesh_job", *job],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for job in jobs
    ]
    try:
        for process in processes:
            output = process.communicate(timeout=400)[0]
            assert process.returncode == 0, output
            assert "passed" in output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("job", ["marginal", "fit", "factors"])
def test_four_devices(job):
    run_jobs_concurrently([job])


def test_two_processes_on_loopback():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    run_jobs_concurrently(*(["processes", port, rank] for rank in "01"))
