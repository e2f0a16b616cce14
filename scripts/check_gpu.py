"""Run the GPU tests and then the GPU benchmark, without a network, and print a report.

    pip install -e ".[test]" torchdr
    python scripts/check_gpu.py

Further arguments, such as --data and --write, go to `scripts/benchmarks/run.py`.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. Without one, `pytest -m gpu` uses a simulated device.")
    search_path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": search_path}
    worker_count = str(min(4, os.cpu_count() or 1))
    commands = (
        ["-m", "pytest", ROOT / "tests", "-q", "--tb=short", "-m", "gpu", "-n", worker_count],
        [ROOT / "scripts/benchmarks/run.py", "gpu", "--device", "cuda", *sys.argv[1:]],
    )
    processes = [
        subprocess.run([sys.executable, *command], env=environment) for command in commands
    ]
    return int(any(process.returncode for process in processes))


if __name__ == "__main__":
    raise SystemExit(main())
