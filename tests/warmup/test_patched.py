import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def generate(arch, tmp_path, *models):
    caches = {"MOEYARD_CACHE_DIR": str(tmp_path / "kernels"), "TRITON_INTERPRET": "0"}
    command = [sys.executable, Path(__file__).with_name("generate.py"), arch, tmp_path, *models]
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])  # all native, and all Triton
def test_warm_up_finds_every_kernel_of_a_left_padded_generate(arch, tmp_path):
    reports = generate(arch, tmp_path)
    assert {model: report["missed"] for model, report in reports.items() if report["missed"]} == {}
    assert reports["patched"]["missed without"] > 0


@pytest.mark.hopper
def test_a_left_padded_generate_runs_in_the_strict_mode(tmp_path):
    assert generate("here", tmp_path, "patched") == {"patched": {"missed": []}}


@pytest.mark.hopper
def test_a_block_fp8_model_runs_in_the_strict_mode(tmp_path):
    assert generate("here", tmp_path, "block fp8") == {"block fp8": {"missed": []}}
