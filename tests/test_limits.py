"""Input size limits, out-of-memory errors and atomic writes under SIGKILL."""

import numpy as np
import torch

import fx

OVERSIZED_INPUT_SCRIPT = """
import resource, struct, zipfile, zlib
from pathlib import Path
import numpy as np, pandas as pd, scipy.sparse as sp, soundfile
from PIL import Image
import fx
from fx.io.image_decoding import decode_image
from fx.io.idx import read_idx

Image.new("L", (1, 1)).save("huge.png")
png = bytearray(Path("huge.png").read_bytes())
png[16:24] = struct.pack(">II", 100_000, 100_000)
png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
Path("huge.png").write_bytes(png)
Path("huge.idx").write_bytes(struct.pack(">HBB2I", 0, 8, 2, 2**20, 2**15))
with open("huge.xlsx", "wb") as file:
    file.truncate(2**29)
for name in ("huge.arff", "huge.jsonl", "huge.libsvm"):
    with open(name, "wb") as file:
        file.truncate(2**32)
Path("wide.libsvm").write_text("1 1:1\\n0 2000000000:1\\n")
soundfile.write("long.flac", np.zeros(100), 1000)
flac = bytearray(Path("long.flac").read_bytes())
flac[22:26] = struct.pack(">I", 101 * 3600 * 1000)  # the number of samples
Path("long.flac").write_bytes(flac)
with zipfile.ZipFile("huge.npz", "w") as archive:
    archive.writestr("X.npy", b"")
    archive.filelist[0].file_size = 2**35
Path("long.csv").write_bytes(b"a,b\\n" + b"1,2\\n" * 2**20 + b'3,"' + b"x" * 2**27 + b'"\\n')
x_wide, ids = np.random.default_rng(0).random((4, 100_000)), np.arange(1_100_000)
words, classes = pd.DataFrame({"a": np.char.add("w", ids.astype(str))}), (ids % 1000).astype(str)
cases = {
    "16,384 columns": lambda: fx.SEPCOR().fit(x_wide, [0, 0, 1, 1]),
    "16,384 rows": lambda: fx.PCA(solver="gram").fit(x_wide.T),
    "4,096 components": lambda: fx.PCA().fit(sp.eye_array(100_000)),
    "20,000 rows": lambda: fx.TSNE(3).fit(x_wide.T),
    "250 megapixels": lambda: decode_image("huge.png"),
    "reads up to 16 GiB": lambda: read_idx(Path("huge.idx")),
    "more than 16 GiB": lambda: fx.read("huge.npz"),
    "256 MiB": lambda: fx.read("huge.xlsx"),
    "huge.arff is above 2 GiB": lambda: fx.read("huge.arff"),
    "huge.jsonl is above 2 GiB": lambda: fx.read("huge.jsonl"),
    "huge.libsvm is above 2 GiB": lambda: fx.read("huge.libsvm"),
    "the limit is 20,000,000": lambda: fx.read("wide.libsvm"),
    "100 hours": lambda: fx.MFCC().transform(["long.flac"]),
    "64 MiB": lambda: fx.read("long.csv").collect(),
    "a million categories": lambda: fx.TablePreparation(keep=["a"]).fit(words),
    "too many values": lambda: fx.information_gain(words[:300_000], classes[:300_000]),
}
fx.SEPCOR, fx.PCA, fx.TSNE, fx.read, fx.TablePreparation, fx.information_gain
baseline_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
for message, case in cases.items():
    try:
        case()
    except ValueError as error:
        assert message in str(error), error
        print("rejected")
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline_rss < 1 << 20  # KiB
"""

KILL_DURING_WRITE_SCRIPT = """
import os
from pathlib import Path
import numpy as np
import fx
from fx.autoencoders.training.callbacks import AtomicCheckpointIO
from fx.runtime.files import write_text
from fx.viz import interactive, projector, report, style

points = np.eye(3)[:, :2]
writers = {
    "model": fx.PCA(1, device="cpu").fit(points).save,
    "last.ckpt": lambda path: AtomicCheckpointIO().save_checkpoint({}, path),
    "map.html": lambda path: interactive.MapPage(points).save(path),
    "report.html": lambda path: write_text(path, report.render_report("", [""], [], [])),
    "map.png": lambda path: style.save_figure(fx.plot.scatter(points), path),
    "projector_config.pbtxt": lambda path: projector.write_projector(Path(), "a", points, {}),
}
os.fsync = lambda _: os.kill(os.getpid(), 9)  # after the write, before the rename
for name, write in writers.items():
    Path(name).write_text("# old")
    if os.fork() == 0:
        write(Path(name))
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -9, name
"""


def test_oversized_input_is_rejected_within_resource_limits(fork_process):
    process = fork_process("-c", OVERSIZED_INPUT_SCRIPT, CUDA_VISIBLE_DEVICES="")
    output = process.communicate(timeout=90)[0]
    assert process.returncode == 0, output
    assert output.count("rejected") == 16, output


def test_sigkill_during_write_preserves_existing_file(fork_process, working_directory):
    process = fork_process("-c", KILL_DURING_WRITE_SCRIPT)
    output = process.communicate(timeout=90)[0]
    assert process.returncode == 0, output
    assert [path.read_text() for path in working_directory.glob("[!.]*") if path.is_file()] == [
        "# old"
    ] * 6


def test_host_out_of_memory_prints_one_line_error(run_cli, rng, monkeypatch):
    np.savez("wide.npz", X=rng.normal(size=(20, 30)), y=np.arange(20) % 2)
    monkeypatch.setattr(fx.SEPCOR, "_solve_moments", lambda *_: torch.empty(1 << 55, device="cpu"))
    assert "SEPCOR ran out of memory" in run_cli(
        "fit", "sepcor", "wide.npz", "--out", "m", fails=True
    )
