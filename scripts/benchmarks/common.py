"""Shared benchmark configuration, timers and result formatting."""

import re
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import torch

import fx

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class BenchmarkConfig:
    """Options shared by all suites.

    `data_directory` contains mnist/, photos/ and text/. `temp_directory` is initially empty.
    `name_filter` restricts a suite to the rows or benchmarks whose name contains it.
    """

    data_directory: Path
    temp_directory: Path
    device: str
    name_filter: str = ""

    def load_mnist(self, split="train"):
        """Return uint8 images of shape (n_samples, 28, 28), and their labels."""
        batch = fx.read(self.data_directory / "mnist", split=split).collect()
        return batch.values, batch.labels


def time_call(function):
    """Call `function`, and return the elapsed seconds and its result."""
    time.sleep(0.15)  # Let the previous library's threads stop spinning.
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def measure_min_time(function, budget=3.0):
    """Return the minimum time of the calls that fit in `budget` seconds.

    `function` is called at least twice, unless the first call takes over five times `budget`.
    """
    first_seconds = time_call(function)[0]
    if first_seconds > 5 * budget:
        return first_seconds
    if first_seconds < 0.05:
        call_count = min(100, int(0.1 / first_seconds))
        timings = (
            time_call(lambda: deque((function() for _ in range(call_count)), 0))[0]
            for _ in range(3)
        )
        return min(timings) / call_count
    return min(
        first_seconds,
        *(time_call(function)[0] for _ in range(max(1, min(5, int(budget / first_seconds))))),
    )


def run_python(*arguments, env=None):
    """Run Python in a subprocess, and return the elapsed seconds and its stdout."""
    command = [sys.executable, *map(str, arguments)]
    seconds, process = time_call(
        lambda: subprocess.run(command, capture_output=True, text=True, env=env)
    )
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stderr}")
    return seconds, process.stdout


@dataclass
class ResourceUsage:
    seconds: float
    memory_gb: float  # peak private memory
    stdout: str


def profile_python(*arguments, env=None):
    """Run Python in a subprocess, and sample its peak private memory. Linux only."""
    start, peak_kib = time.perf_counter(), 0
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kib = max([peak_kib, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.01)
        if process.returncode:
            raise RuntimeError(f"{command} failed")
        return ResourceUsage(
            time.perf_counter() - start, peak_kib * 1024 / 1e9, process.stdout.read()
        )


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def format_ratio(fx_seconds, peer_seconds):
    return f"{peer_seconds / fx_seconds:.{2 if peer_seconds < 10 * fx_seconds else 0}f}x"


def format_comparison(fx_seconds, peer_seconds):
    """Format fx's time and speedup, in bold if it is slower than the peer and over 1 ms."""
    cell = f"{format_duration(fx_seconds)}, {format_ratio(fx_seconds, peer_seconds)}"
    return f"**{cell}**" if fx_seconds > max(peer_seconds, 1e-3) else cell


def make_speed_row(workload, fx_seconds, peer_name, peer_seconds, target="", note=""):
    """Return a row of the speed comparison table."""
    return {
        "Work": workload,
        "fx": format_duration(fx_seconds),
        "Peer": peer_name,
        "Peer's time": format_duration(peer_seconds),
        "Ratio": format_ratio(fx_seconds, peer_seconds),
        "Target": target,
        "Notes": note,
    }


def make_metric_row(description, measurement, target=""):
    """Return a row of the table of absolute measurements."""
    return {"What": description, "Measured": measurement, "Target": target}
