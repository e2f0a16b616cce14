"""Multi-process runs, with the gloo backend on the loopback interface."""

import shutil
import socket
import time

import numpy as np
import pandas as pd
import pytest
from packing import write_tar

import fx

RUN_COMMANDS_SCRIPT = """
import shlex, sys
from fx.cli.main import main
from fx.runtime.distributed import join_process_group

with join_process_group():
    for command in sys.argv[1:]:
        print("status", main(shlex.split(command)), flush=True)
"""

WORLD_SIZE_SCRIPT = """
import sys
from fx.cli.main import main
from fx.runtime.distributed import get_world_size
from torch.nn.parallel import DistributedDataParallel

DistributedDataParallel._sync_buffers = None  # No step may broadcast them.
main(sys.argv[1:])
print("processes:", get_world_size())
"""


@pytest.fixture
def launch_ranks(fork_process):
    """Start processes with torchrun's environment variables, but without its supervisor."""

    def start_ranks(world_size, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as port_socket:
            environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port_socket.getsockname()[1]}
        environment |= {
            "WORLD_SIZE": world_size,
            "LOCAL_WORLD_SIZE": world_size,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TORCHELASTIC_RUN_ID": "test"}
        return [
            fork_process(*arguments, RANK=rank, LOCAL_RANK=rank, **environment)
            for rank in range(world_size)
        ]

    return start_ranks


def test_uneven_and_empty_shards_match_single_process(
    launch_ranks, run_cli, digits, working_directory
):
    table = (
        pd.DataFrame(digits[0][:, 10:30] + 1e4, dtype="f4").add_prefix("p").assign(label=digits[1])
    )
    table = table.sort_values("label").assign(
        name=[f"n{row_index}" for row_index in range(len(table))]
    )
    table.iloc[-5, 3] = np.nan
    for name, shard_rows in (
        ("shards/a", table[:200]),
        ("shards/b", table[200:]),
        ("bad/a", table[:200]),
    ):
        (working_directory / name).parent.mkdir(exist_ok=True)
        shard_rows.to_parquet(f"{name}.parquet", index=False)
    table.assign(p4=np.inf).to_parquet("bad/b.parquet", index=False)
    np.save("seven.npy", digits[0][:7])
    methods = ("pca", "lda", "vif", "gain")
    commands = [f"fit {method} shards --out {method}" for method in methods]
    commands += [
        "fit pca shards --impute mean --out mean",
        "transform lda shards --out out.parquet",
        "fit pca seven.npy --n-components 3 --out seven",
        "fit kmeans seven.npy --n-clusters 2 --out kmeans",
    ]
    commands += ["transform seven seven.npy --out out.npy", "fit pca bad --out never"]
    for process in launch_ranks(3, "-c", RUN_COMMANDS_SCRIPT, *commands):
        output = process.communicate(timeout=120)[0]
        assert output.count("status 0") == 9, output
        assert "b.parquet, row 0, column 'p4' is infinite" in output, output
    run_cli("fit", "kmeans", "seven.npy", "--n-clusters", 2, "--out", "kmeans-alone")
    assert fx.load("kmeans").inertia_ == pytest.approx(fx.load("kmeans-alone").inertia_)
    for method in methods:
        run_cli("fit", method, "shards", "--out", f"{method}-alone")
        expected = fx.load(f"{method}-alone").transform(table)
        np.testing.assert_allclose(fx.load(method).transform(table), expected, atol=1e-3)
    numeric_columns = table.filter(regex=r"^p\d").astype("f8")
    expected_variances = np.linalg.eigvalsh(numeric_columns.fillna(numeric_columns.mean()).cov())[
        ::-1
    ]
    np.testing.assert_allclose(
        fx.load("mean")[-1].explained_variance_, expected_variances, rtol=1e-4
    )
    output_table = pd.read_parquet("out.parquet")
    assert output_table["name"].tolist() == table["name"].tolist()
    np.testing.assert_allclose(output_table.iloc[:, 2:], fx.load("lda").transform(table), atol=1e-3)
    np.testing.assert_allclose(
        np.load("out.npy"), fx.PCA(3).fit_transform(digits[0][:7]), atol=1e-8
    )


def test_two_process_training_matches_single_process(
    fork_process, run_cli, digits, working_directory
):
    np.savez("data.npz", x_train=digits[0][:263], x_test=digits[0][300:400])
    base_command = "train data.npz --hidden 16 --n-components 4 --max-epochs 3 --batch-size 32"
    base_command = [
        *base_command.split(),
        "--validation-fraction",
        0.025,
        "--device",
        "cpu",
        "--out",
    ]
    torchrun_command = (
        "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    )
    torchrun_command = [*torchrun_command.split(), "--start-method", "fork", "--run-path"]
    slurm_environment = {
        "SLURM_NTASKS": 1,
        "SLURM_JOB_NAME": "job",
        "SLURM_PROCID": 0,
        "SLURM_LOCALID": 0,
    }
    slurm_environment["GLOO_SOCKET_IFNAME"] = "lo"
    (working_directory / "counting.py").write_text(WORLD_SIZE_SCRIPT)
    for name, start_process in (
        (
            "torchrun",
            lambda: fork_process(
                *torchrun_command, "counting.py", *base_command, "torchrun", GLOO_SOCKET_IFNAME="lo"
            ),
        ),
        (
            "lightning",
            lambda: fork_process(
                "counting.py", *base_command, "lightning", "--devices", 2, **slurm_environment
            ),
        ),
    ):
        output = start_process().communicate(timeout=120)[0]
        assert output.count("Test error") == output.count("Training in") == 1, (name, output)
    assert "processes: 2" in output  # SLURM_NTASKS is 1.
    run_cli(*base_command, "alone")
    reference_model, *distributed_models = (
        fx.load(f"{name}/model.safetensors") for name in ("alone", "torchrun", "lightning")
    )
    for model in distributed_models:  # Padding the seven validation rows would change the errors.
        pd.testing.assert_frame_equal(model.history_, reference_model.history_, rtol=1e-4)


def test_killed_rank_stops_peer_and_embed_resumes(
    launch_ranks, run_cli, make_image_files, weights, working_directory
):
    make_image_files(121)
    command = ("embed", "photos", "--weights", weights, "--layer", "layer3", "--out")
    first_rank, second_rank = launch_ranks(2, "-m", "fx", *command, "shared.parquet")
    journal_path, deadline = (
        working_directory / ".shared.parquet.unfinished/1.sqlite",
        time.monotonic() + 60,
    )
    while (
        not (journal_path.exists() and journal_path.stat().st_size > 30_000)
        and time.monotonic() < deadline
    ):
        time.sleep(0.02)
    second_rank.kill()
    output = first_rank.communicate(timeout=20)[0]
    assert first_rank.returncode == 1
    assert "another process of this run has ended" in output
    assert not (working_directory / "shared.parquet").exists()
    first_output, second_output = (
        process.communicate(timeout=120)[0]
        for process in launch_ranks(2, "-m", "fx", *command, "shared.parquet")
    )
    assert "121 embedded" in first_output
    assert " 0 before" not in first_output
    assert "embedded" not in second_output
    run_cli(*command, "alone.parquet", "--device", "cpu")
    assert (working_directory / "shared.parquet").read_bytes() == (
        working_directory / "alone.parquet"
    ).read_bytes()


def test_ranks_share_archives_and_their_members(
    launch_ranks, make_image_files, weights, working_directory
):
    fx.ResNet50Embedder(weights, layer="layer1").fit().save("model.safetensors")
    for index, path in enumerate(make_image_files(9)):
        write_tar(f"shards/{index}.tar", {"0.png": path.read_bytes(), "1.png": b"bad"})
    shutil.make_archive("photos", "zip", "photos")
    names = ("shards", "photos.zip")
    commands = [f"embed {n} --model model.safetensors --out shared/{n}.parquet" for n in names]
    for process in launch_ranks(2, "-c", RUN_COMMANDS_SCRIPT, *commands):
        assert process.communicate(timeout=120)[0].count("status 0") == 2
    for name in names:
        fx.embed_dataset(name, f"alone/{name}.parquet", model="model.safetensors")
        expected = (working_directory / f"alone/{name}.parquet").read_bytes()
        assert (working_directory / f"shared/{name}.parquet").read_bytes() == expected
