"""Ranks in real processes: over gloo, and over shared memory or CUDA IPC."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

WORKER = Path(__file__).with_name("ranks_in_processes.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("scenario", "backends"),
    [
        ("rounds", ["torch", "triton", "hybrid", "native"]),
        ("dead", ["torch", "triton", "native"]),
        ("idle", ["torch"]),
    ],
    ids=["rounds", "a rank dies", "a rank never calls"],
)
def test_three_processes(native, tmp_path, scenario, backends):
    logs = [tmp_path / f"{rank}.log" for rank in range(3)]
    workers = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, WORKER, scenario, str(rank), "3", tmp_path / "store", *backends]
            with log.open("w") as file:
                workers.append(subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | LOOPBACK))
        codes = [worker.wait(300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert codes == [0, 0, 0], "\n".join(log.read_text() for log in logs)
