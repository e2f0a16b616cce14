"""Embed a directory of photos with Ray Data, into Parquet files that every fx command reads.

    python examples/photos_on_ray.py photos embeddings
    fx similar embeddings new.jpg

It needs the extra `ray`. It joins the cluster that RAY_ADDRESS names, whose nodes must all see both
directories. Otherwise it starts one on this machine, which uses only the loopback interface.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import fx

# Ray reads these on import. Without the second, it listens on every interface, and finds its own
# address by connecting a socket to a public DNS server. Despite its name, it applies to Linux.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
if "RAY_ADDRESS" not in os.environ:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
import ray


def start_local_cluster(state_directory, **options):
    # Even with usage statistics off, Ray queries the cloud providers' metadata addresses unless
    # ~/ray_bootstrap_config.yaml exists. So its daemons get a home directory with that file.
    Path(state_directory, "ray_bootstrap_config.yaml").write_text("{}")
    token_path = Path(state_directory, ".ray", "auth_token")  # Ray creates it.
    worker_variables = {"HOME": str(Path.home()), "RAY_AUTH_TOKEN_PATH": str(token_path)}
    worker_environment = {"env_vars": worker_variables}
    with patch.dict(os.environ, HOME=state_directory):
        ray.init("local", include_dashboard=False, runtime_env=worker_environment, **options)


def embed_photos(directory, output_directory, embedder, batch_size=512):
    resources = ray.cluster_resources()
    gpu_count, cpu_count = int(resources.get("GPU", 0)), int(resources["CPU"])
    # A worker has a GPU and cores to decode on, or one core. One core stays free to read and write.
    worker_count = gpu_count or max(1, cpu_count - 1)
    photos = ray.data.read_binary_files(
        os.fspath(Path(directory).resolve()),
        include_paths=True,
        file_extensions=["jpg", "jpeg", "png", "webp"],
    )
    embeddings = photos.map_batches(
        fx.BatchEmbedder,
        fn_constructor_args=(embedder, "bytes"),
        compute=ray.data.ActorPoolStrategy(size=worker_count),
        batch_format="pyarrow",
        batch_size=batch_size,
        num_gpus=min(gpu_count, 1),
        num_cpus=(cpu_count - 1) // worker_count,
    )
    # By default, a second run would append a second copy of every row.
    embeddings.write_parquet(os.fspath(Path(output_directory).resolve()), mode="error")


def main(directory, output_directory):
    embedder = fx.ImageEmbedder("timm/vit_small_patch14_dinov2.lvd142m")
    with tempfile.TemporaryDirectory() as state_directory:
        if "RAY_ADDRESS" in os.environ:
            ray.init()
        else:
            start_local_cluster(state_directory)
        try:
            embed_photos(directory, output_directory, embedder)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
