"""The number of devices is fixed when JAX starts, so their tests run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path


def test_on_eight_devices(tmp_path):
    options = ["-q", "-m", "not slow", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, Path(__file__).with_name("eight_devices.py")],
        env=inherited | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
