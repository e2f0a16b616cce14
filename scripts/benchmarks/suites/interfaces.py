"""Cold and warm timings of fit, transform, forward, save and load for every extractor.

Each cell has fx's time and its speedup over the fastest peer at that step. If both take under 50
ms, the cell is in parentheses and the manual omits it.
"""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import joblib
import numpy as np
import torch
from cases import CASE_GENERATORS
from common import format_comparison, measure_min_time, time_call
from peers.models import TorchBaseline

import fx

PACKAGES = ["scikit-learn", "pandas", "feature-engine", "openTSNE", "umap-learn", "timm"]
EXTRA_STEP = "Inverse or predict"
STEPS = ("First call", "Fit", "Transform", EXTRA_STEP, "Module", "Save", "Load")
MIN_REPORTED_SECONDS = 0.05
MAX_BATCH_VALUES = 1 << 21  # in the input of `forward`

_FORKSERVER = multiprocessing.get_context("forkserver")
_FORKSERVER.set_forkserver_preload(["cases", "fx.core.matrix_extractor"])


def time_first_call(factory, x, y, x_test):
    """Return the seconds for the first fit and transform of a process, including imports."""
    model = factory()
    gc.freeze()  # Garbage collection would otherwise copy the fork's shared pages.
    return time_call(lambda: model.fit(x, y).transform(x_test))[0]


def time_cold_start(*arguments):
    with ProcessPoolExecutor(1, _FORKSERVER) as executor:
        return executor.submit(time_first_call, *arguments).result()


def time_forward_backward(forward, batch):
    return measure_min_time(lambda: torch.autograd.grad(forward(batch).sum(), batch), budget=1)


def make_io_functions(model, factory, path):
    """Return functions that save `model` to `path` and load it."""
    if isinstance(model, torch.nn.Module):
        return partial(model.save, path), partial(fx.load, path, model.device)
    if not isinstance(model, TorchBaseline):
        return partial(joblib.dump, model, path), partial(joblib.load, path)

    def load_weights():
        peer = factory()
        (peer if hasattr(peer, "network") else peer.fit()).network.load_state_dict(torch.load(path))

    return lambda: torch.save(model.network.state_dict(), path), load_weights


def time_steps(case, factory, path):
    """Return a fitted model and its seconds for each step."""
    model, x_test = factory(), case.x if case.x_test is None else case.x_test
    # Run twice to exclude a cold disk cache and cached compilation.
    timings = {
        "First call": min(time_cold_start(factory, case.x, case.y, x_test) for _ in range(2))
    }
    timings["Fit"] = measure_min_time(lambda: factory().fit(case.x, case.y), budget=1)
    model.fit(case.x, case.y)
    timings["Transform"] = measure_min_time(lambda: model.transform(x_test), budget=1)
    if case.extra_method and hasattr(model, case.extra_method):
        inputs = x_test if case.extra_method == "predict" else model.transform(x_test)
        timings[EXTRA_STEP] = measure_min_time(
            partial(getattr(model, case.extra_method), inputs), budget=1
        )
    save_model, load_model = make_io_functions(model, factory, path)
    return model, timings | {
        "Save": measure_min_time(save_model, budget=1),
        "Load": measure_min_time(load_model, budget=1),
    }


def format_cell(fx_seconds, peer_seconds):
    return (
        format_comparison(fx_seconds, peer_seconds)
        if max(fx_seconds, peer_seconds) > MIN_REPORTED_SECONDS
        else f"({format_comparison(fx_seconds, peer_seconds)})"
    )


def filter_rows(rows):
    blanked_rows = (
        {name: "" if cell[:1] == "(" else cell for name, cell in row.items()} for row in rows
    )
    return [row for row in blanked_rows if any(row[step] for step in STEPS)]


def benchmark_case(case, config):
    model, fx_timings = time_steps(case, case.fx_factory, config.temp_directory / "fx")
    peer_results = [
        time_steps(case, factory, config.temp_directory / "peer") for factory in case.peers.values()
    ]
    cells, peer = dict.fromkeys(STEPS, ""), peer_results[0][0]
    for step, seconds in fx_timings.items():
        cells[step] = format_cell(
            seconds, min(timings[step] for _, timings in peer_results if step in timings)
        )
    if case.torch_factory or isinstance(peer, TorchBaseline):
        x = np.asarray(case.x)
        x = x if isinstance(model, fx.BatchedPCA) else x[: min(MAX_BATCH_VALUES // x[0].size, 4096)]
        batch = torch.tensor(x, dtype=torch.float32, device=config.device).contiguous()
        forward_functions = (model, case.torch_factory(model) if case.torch_factory else peer)
        cells["Module"] = format_cell(
            *(
                time_forward_backward(forward, batch.requires_grad_())
                for forward in forward_functions
            )
        )
    peer_name = ", ".join(
        dict.fromkeys(peer_name.split()[0].strip(",") for peer_name in case.peers)
    )
    if hasattr(peer, "reconstruction_error"):
        errors = (estimator.reconstruction_error(case.x).mean() for estimator in (model, peer))
        peer_name += "; error {:.3g} against its {:.3g}".format(*errors)
    return {"Work": case.name, "Peer": peer_name} | cells


def run_suite(config):
    for generate_cases in CASE_GENERATORS:
        for case in generate_cases(config):
            if config.name_filter in case.name:
                yield benchmark_case(case, config)
