"""Writers of archives, and a small image embedder for them."""

import io
import json
import tarfile
from functools import cache
from pathlib import Path

import pyarrow as pa
import torch

import fx


def write_tar(name, contents):
    Path(name).parent.mkdir(exist_ok=True)
    with tarfile.open(name, "w:gz" if str(name).endswith(".gz") else "w") as archive:
        for member_name, content in contents.items():
            member = tarfile.TarInfo(member_name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def make_hub_table(contents, labels):
    """Return a table as Hugging Face's `datasets` writes one with an image and a class."""
    names = sorted(set(labels))
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    cells = [{"bytes": content, "path": f"{i}.png"} for i, content in enumerate(contents)]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"image": cells, "label": [*map(names.index, labels)]}, metadata=metadata)


@cache
def make_embedder():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = torch.nn.Conv2d(3, 8, 8, stride=8)
    return fx.ImageEmbedder(network, image_size=16, precision="float32").fit()


def embed_images(data, out=None, **options):
    return fx.embed_dataset(data, out, model=make_embedder(), **options)
