"""Behavior in host processes: threads, forks, cgroups, torch settings and network access."""

import errno
import gzip
import json
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import fx
from fx.io.image_decoding import decode_image
from fx.io.metadata import lookup_weights_path
from fx.io.tables.reader import BlockParser
from fx.runtime import parallel
from fx.runtime.jit import compile_kernel
from fx.runtime.suppression import suppress_warnings

FORK_SCRIPT = """
import os, signal, numpy as np, fx

x = np.load("x.npy")
model = fx.load("model")
expected = model.transform(x)  # A server also warms up before it forks.
if os.fork() == 0:
    signal.alarm(20)
    os._exit(not np.array_equal(model.transform(x), expected))
assert os.wait()[1] == 0
assert np.array_equal(model.transform(x), expected)
"""


def test_transform_works_in_forked_child(fork_process, rng):
    x = rng.normal(size=(2000, 400))
    np.save("x.npy", x), fx.PCA(100).fit(x).save("model")
    process = fork_process("-c", FORK_SCRIPT, OMP_NUM_THREADS=2, CUDA_VISIBLE_DEVICES="")
    assert process.wait(60) == 0, process.communicate()[0]


@pytest.fixture
def four_threads():
    original_count = torch.get_num_threads()
    with threadpool_limits(4):  # With 1 thread, a leaked limit of 1 would be undetectable.
        torch.set_num_threads(4)
        yield
    torch.set_num_threads(original_count)


def run_in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_concurrent_fits_preserve_thread_counts(four_threads, rng):
    x, original_pool_info = rng.normal(size=(20_000, 100)), threadpool_info()

    def fit_and_get_thread_count(_):
        fx.PCA(3, device="cpu").fit(x)
        return torch.get_num_threads()

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(fit_and_get_thread_count, range(4))) == {4}
    with parallel.limit_intra_op_threads():
        assert (torch.get_num_threads(), run_in_new_thread(torch.get_num_threads)) == (1, 4)
    assert threadpool_info() == original_pool_info
    assert run_in_new_thread(torch.get_num_threads) == 4


def test_concurrent_transforms_after_partial_fit_solve_once(rng, monkeypatch):
    x, original_solve, solver_thread_ids = rng.normal(size=(500, 200)), fx.PCA._solve_moments, []
    model, expected = fx.PCA(3).partial_fit(x), fx.PCA(3).fit_transform(x)

    def delay_solver(*arguments):
        solver_thread_ids.append(threading.get_ident())
        time.sleep(0.1)
        original_solve(*arguments)

    monkeypatch.setattr(fx.PCA, "_solve_moments", delay_solver)
    with ThreadPoolExecutor(8) as pool:
        for features in pool.map(model.transform, [x] * 8):
            np.testing.assert_allclose(features, expected, atol=1e-8)
    assert len(solver_thread_ids) == 1


def test_cgroup_cpu_quota_limits_thread_count(four_threads, rng, monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _: 1)
    monkeypatch.setattr(
        parallel, "count_available_cores", parallel.count_available_cores.__wrapped__
    )
    thread_counts = set()

    def generate_batches():
        for _ in range(8):
            yield rng.normal(size=(5000, 50))
            thread_counts.add((torch.get_num_threads(), threading.active_count()))

    initial_thread_count = threading.active_count()
    fx.PCA(2, device="cpu").fit(generate_batches()).transform(generate_batches())
    assert thread_counts == {(1, initial_thread_count)}
    assert torch.get_num_threads() == 4


PRECISION_FLAGS_SCRIPT = """
import torch
from fx.runtime.devices import use_full_precision

backends = torch.backends
cudnn, matmul, mkldnn = backends.cudnn, backends.cuda.matmul, backends.mkldnn
flags = (backends, cudnn, cudnn.conv, matmul, mkldnn.conv, mkldnn.matmul)

def get_flag_values():
    '''Return each flag's value under each global setting, which shows whether it inherits.'''
    original_precision, values = backends.fp32_precision, []
    for precision in ("ieee", "tf32", original_precision):
        backends.fp32_precision = precision
        values.append([flag.fp32_precision for flag in flags])
    return values

for flag in (None, *flags[:4]):
    if flag:
        flag.fp32_precision = "tf32"
    expected = get_flag_values()
    with use_full_precision(torch.device("cuda")):
        assert {cudnn.conv.fp32_precision, matmul.fp32_precision} <= {"ieee", "none"}
    assert get_flag_values() == expected, flag
"""


def test_full_precision_restores_backend_flags(spawn_process):
    process = spawn_process("-c", PRECISION_FLAGS_SCRIPT)
    assert process.wait(60) == 0, process.stdout.read()


SOCKET_AUDIT_SCRIPT = """
import json, shlex, sys
from pathlib import Path

socket_events = []
sys.addaudithook(
    lambda event, details: event in ("socket.connect", "socket.sendto", "socket.getaddrinfo")
    and socket_events.append(event)
)
from fx.cli.main import main

def list_sockets():  # Native libraries bypass the audit hook, so also check /proc.
    links = (str(fd.resolve()) for fd in Path("/proc/self/fd").glob("*"))
    return {link for link in links if "socket" in link}

inherited_sockets = list_sockets()
for command in sys.argv[1:-1]:
    assert main(shlex.split(command)) == 0
assert not socket_events, socket_events
assert list_sockets() == inherited_sockets
assert "onnxruntime" not in sys.modules
Path("home.json").write_text(json.dumps([p.name for p in Path.home().glob(".*/*")]))
main(shlex.split(sys.argv[-1]))
"""


def test_commands_connect_only_for_requested_downloads(
    spawn_process, make_image_files, weights, working_directory
):
    requests = []

    class HubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["user-agent"]))
            self.send_error(404)

        do_HEAD = do_POST = do_GET

    make_image_files(32), (working_directory / "home").mkdir()
    commands = [
        f"embed photos --weights {weights} --layer layer1 --out e.parquet --logdir runs/e",
        "train e.parquet --hidden 4 --max-epochs 1",
        "fit pca e.parquet --out pca",
        "transform pca photos --out pca.csv",
        "tsne e.parquet --max-iter 9 --out map.html",
        "select pca.csv --out chosen",
        "embed photos --weights some/model --out hub.parquet",
    ]
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HOME": working_directory / "home",
            "XDG_CACHE_HOME": working_directory / "home/.cache",
            "HF_HOME": working_directory / "hub",
        }
        endpoint = f"http://127.0.0.1:{server.server_port}"
        process = spawn_process(
            "-c",
            SOCKET_AUDIT_SCRIPT,
            *commands,
            HF_ENDPOINT=endpoint,
            HF_HUB_ETAG_TIMEOUT=10**9,  # overflows the HTTP client's timeout
            NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1",
            **environment,
        )
        output = process.communicate(timeout=120)[0]
        server.shutdown()
    assert process.returncode == 0, output
    assert "could not download some/model" in output, output
    assert set(json.loads((working_directory / "home.json").read_text())) <= {
        "matplotlib",
        "fontconfig",
    }
    assert requests
    assert all(path.startswith("/some/model/") for path, _ in requests)
    assert not any("torch/" in user_agent or "agent/" in user_agent for _, user_agent in requests)


def test_fit_converts_csv_batches_in_worker_threads(working_directory, rng, monkeypatch):
    monkeypatch.setattr(parallel, "count_available_cores", lambda: 2)
    with gzip.open("a.csv.gz", "wt", compresslevel=1) as file:
        np.savetxt(file, rng.normal(size=(60_000, 2)), delimiter=",")
    source, worker_threads, original_convert = fx.read("a.csv.gz"), set(), BlockParser.make_batch
    assert source.head

    def record_worker_thread(*arguments):
        worker_threads.add(threading.current_thread())
        return original_convert(*arguments)

    monkeypatch.setattr(BlockParser, "make_batch", record_worker_thread)
    fx.PCA(1, device="cpu").fit(source)
    assert worker_threads
    assert threading.current_thread() not in worker_threads


def test_fit_decodes_images_in_parallel(make_image_files, monkeypatch):
    monkeypatch.setattr(parallel, "count_available_cores", lambda: 2)
    make_image_files(6)
    source, barrier = fx.read("photos", image_size=1), threading.Barrier(2, timeout=10)
    assert source.head

    def decode_at_barrier(*arguments):
        barrier.wait()
        return decode_image(*arguments)

    monkeypatch.setattr("fx.io.images.decode_image", decode_at_barrier)
    # Stream the source, as if too large to materialize; the fit reads it on one thread.
    assert fx.PCA(1, solver="covariance", device="cpu").fit(source).moments_.count == 6


def test_host_settings_are_unchanged_during_and_after_calls(
    fork_process, make_image_files, make_audio_files, working_directory
):
    make_image_files(4), make_audio_files(working_directory / "sounds", 2)
    process = fork_process(Path(__file__).parent / "support/watch_settings.py", OMP_NUM_THREADS=2)
    assert process.wait(120) == 0, process.communicate()[0]


def test_warning_suppression_is_thread_local():
    with pytest.warns(UserWarning) as warning_records, suppress_warnings():
        warnings.warn("own", stacklevel=1)
        run_in_new_thread(lambda: warnings.warn("other", stacklevel=1))
    assert [str(warning.message) for warning in warning_records] == ["other"]


def test_missing_home_directory_and_full_cache_are_not_fatal(
    working_directory, monkeypatch, make_timm_model
):
    def raise_home_error():
        raise RuntimeError("Could not determine home directory.")

    def raise_disk_full_error(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    for name in ("FX_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(Path, "home", raise_home_error)
    embedder = fx.ImageEmbedder(weights := make_timm_model("convnext_atto"))
    embedder.register_weights_path()
    assert lookup_weights_path(embedder.settings_["weights_sha256"]) == weights
    monkeypatch.setattr("numba.core.caching.Cache._save_overload", raise_disk_full_error)
    (working_directory / "kernel.py").write_text("def add_one(x):\n    return x + 1")
    monkeypatch.syspath_prepend(working_directory)
    assert compile_kernel(import_module("kernel").add_one)(1) == 2
