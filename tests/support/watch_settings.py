"""Call fx from several threads while another thread polls the process-wide settings."""

import logging
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import scipy.sparse as sp
import torch
from PIL import Image, ImageFile
from threadpoolctl import threadpool_info

import fx

Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = 12_345, True
x = np.random.default_rng(0).normal(size=(6000, 100))
term_matrix = sp.random_array((50, 40), density=0.2, rng=0, format="csr")
lsa, embedder = (
    fx.LSA(2).fit(term_matrix),
    fx.ImageEmbedder(torch.nn.Conv2d(3, 2, 1), image_size=16),
)
CALLS = [
    (200, lambda: lsa.transform(term_matrix)),
    (4, lambda: fx.PCA(2, device="cpu").fit(x).transform(x)),
    (8, lambda: embedder.transform("photos")),
    (4, lambda: fx.SIFT().keypoints("photos")),
    (4, lambda: fx.MFCC().transform("sounds")),
    (1, lambda: fx.DenseAutoencoder(2, hidden=[4], max_epochs=2, device="cpu").fit(x[:300])),
]


def get_constant_settings():
    logger_names = ("", "lightning.pytorch", "lightning.fabric", "transformers", "torch.onnx")
    # Ignore filters with a message pattern, which other libraries install temporarily.
    broad_filters = [
        entry
        for entry in list(warnings.filters)
        if entry[1] is None and issubclass(UserWarning, entry[2])
    ]
    return {
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "warnings": broad_filters,
        "logging": [logging.getLogger(name).level for name in logger_names],
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "directory": os.getcwd(),  # noqa: PTH109
    }


def get_restored_settings():
    """Return settings that fx may change temporarily, such as process-wide thread counts."""
    return threadpool_info(), cv2.getNumThreads(), list(warnings.filters), dict(os.environ)


def watch_settings():
    while not stop_event.wait(0.0002):
        changed_settings.update(
            name
            for name, value in get_constant_settings().items()
            if value != constant_settings[name]
        )


for _, call in CALLS:  # Libraries add filters and thread pools as they are imported.
    call()
constant_settings, restored_settings = get_constant_settings(), get_restored_settings()
assert constant_settings["torch"][0] == 2
assert constant_settings["Pillow"] == (12_345, True)
changed_settings, stop_event = set(), threading.Event()
sys.setswitchinterval(1e-4)
watcher = threading.Thread(target=watch_settings, daemon=True)
watcher.start()
for call_count, call in CALLS:
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(call) for _ in range(call_count)]:
            future.result()
stop_event.set()
watcher.join()
assert not changed_settings, changed_settings
assert (get_constant_settings(), get_restored_settings()) == (constant_settings, restored_settings)
