"""Run the Ray example on a real local cluster without a network, and kill a worker midway."""

import ipaddress
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import fx

ROOT = Path(__file__).parents[2]
WORKER_COUNT = 2
_ADDRESS_PATTERN = re.compile(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


class CrashingEmbedder(fx.BatchEmbedder):
    """Logs each call. The first process that reaches its third batch kills itself, once."""

    batch_count = 0

    def __call__(self, batch):
        self.batch_count += 1
        result = super().__call__(batch)
        with Path("calls.log").open("a") as log:
            print(os.getpid(), file=log)
        if self.batch_count == 3:
            try:
                Path("killed").touch(exist_ok=False)
            except FileExistsError:
                return result
            os.kill(os.getpid(), signal.SIGKILL)
        return result


def find_missing_requirement():
    """Return what this machine lacks to run an isolated cluster, or None."""
    if find_spec("ray") is None:
        return "ray"
    for program in ("unshare", "ip", "strace"):
        if shutil.which(program) is None:
            return program
    is_allowed = subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0
    return None if is_allowed else "the permission to create a network namespace"


def run_cluster(directory, photo_directory, model_path, batch_size):
    """Write `directory`/embeddings. Return each call's process, and the addresses Ray named."""
    trace_path = directory / "network.log"
    syscalls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    command = [
        *("unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
        *("strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", syscalls, "-o", trace_path),
        *("timeout", "400", sys.executable, __file__, photo_directory, model_path, batch_size),
    ]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(Path(__file__).parent)])
    subprocess.run([*map(str, command)], cwd=directory, env=environment, check=True)
    addresses = map(ipaddress.ip_address, set(_ADDRESS_PATTERN.findall(trace_path.read_text())))
    return (directory / "calls.log").read_text().split(), set(addresses)


def main(photo_directory, model_path, batch_size):
    example = runpy.run_path(ROOT / "examples/photos_on_ray.py")
    fx.BatchEmbedder = CrashingEmbedder
    with tempfile.TemporaryDirectory() as state_directory:
        example["start_local_cluster"](
            state_directory,
            num_cpus=WORKER_COUNT + 1,
            num_gpus=0,
            object_store_memory=200 << 20,
            _temp_dir=state_directory,
        )
        example["ray"].data.DataContext.get_current().read_op_min_num_blocks = 8
        try:
            example["embed_photos"](photo_directory, "embeddings", model_path, int(batch_size))
        finally:
            example["ray"].shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
