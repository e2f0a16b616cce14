"""Write a small file of each persisted type, and its expected outputs, into a new directory.

PYTHONPATH=$PWD/tests/support python tests/stored/write.py tests/stored/FORMAT
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import timm
import torch
from packing import write_tar
from PIL import Image
from safetensors.torch import save_file
from sklearn.pipeline import make_pipeline
from speech_model import write_speech_model
from torchvision.models import resnet50
from vision_models import write_image_text_model

import fx
from fx.cli.main import main
from fx.embedding import output


def build_custom_modules():
    return {"encoder": torch.nn.Linear(4, 4), "decoder": torch.nn.Linear(2, 4)}


def write_timm_model():
    model_arguments = {"dims": [4, 4, 8, 8], "depths": [1, 1, 1, 1]}
    model = timm.create_model("convnext_atto", num_classes=0, **model_arguments)
    config = {"architecture": "convnext_atto", "num_classes": 0, "model_args": model_arguments}
    (directory := Path("timm_model")).mkdir()
    (directory / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": model.pretrained_cfg})
    )
    save_file(model.state_dict(), directory / "model.safetensors")
    return str(directory)


def write_text_model():
    from sentence_model import write_sentence_model

    return write_sentence_model(Path("text_model"))


def make_tickets(rng):
    """Return a table with a date, free text and a large category."""
    words = rng.choice(
        ["printer", "is", "very", "slow", "again", "login", "fails", "today"], (40, 9)
    )
    dates = pd.date_range("2024-01-13", periods=40, freq="11D").strftime("%Y-%m-%d")
    texts = [" ".join(row) for row in words]
    return pd.DataFrame({"opened": dates, "body": texts, "team": rng.choice(list("abcdef"), 40)})


def write_stored_files(directory):
    directory.mkdir()
    os.chdir(directory)
    rng = np.random.default_rng(0)
    y = np.arange(40) % 3
    matrix = (
        rng.normal(size=(40, 2)) @ rng.normal(size=(2, 4))
        + rng.normal(size=(40, 4)) / 3
        + y[:, None]
    )
    inputs = {
        "matrix": matrix,
        "matrices": matrix.reshape(2, 20, 4),
        "texts": np.array(["red fox", "red hen", "brown fox jumps"]),
        "images": rng.integers(256, size=(2, 12, 12, 3), dtype=np.uint8),
    }
    table = pd.DataFrame(matrix, columns=list("abcd")).assign(town=rng.choice(["x", "y"], 40))
    table.loc[3, "a"] = np.nan
    table.to_csv("table.csv", index=False)
    torch.manual_seed(0)
    torch.save(resnet50().state_dict(), "weights.pth")
    training_options = {"max_epochs": 2, "random_state": 0}
    models = {
        "matrix": [
            fx.PCA(2, whiten=True),
            fx.LDA(),
            fx.SEPCOR(2),
            fx.CorrelationMerger(2, max_correlation=0, merge="weighted"),
            fx.VIFSelector(3),
            fx.InformationGainSelector(2),
            fx.DenseAutoencoder(2, hidden=[4], log_dir="run", **training_options),
            fx.ConvAutoencoder(2, channels=[2], **training_options),
            fx.TSNE(perplexity=3, random_state=0),
        ],
        "matrices": [fx.BatchedPCA(2)],
        "texts": [fx.LSA(2)],
        "images": [fx.ResNet50Embedder("weights.pth", layer="layer1", precision="float32")],
        "table": [make_pipeline(fx.TablePreparation(), fx.ChainSelector(2))],
    }
    models["matrix"].append(
        fx.Autoencoder(**build_custom_modules(), variational=True, **training_options)
    )
    models["matrix"] += [fx.UMAP(n_neighbors=5, random_state=0), fx.Neighbors(3)]
    models["images"] += [fx.ImageEmbedder(write_timm_model(), image_size=32, precision="float32")]
    models["texts"] += [fx.TextEmbedder(str(write_text_model()), precision="float32")]
    models["sounds"], models["textures"] = [fx.MFCC(deltas=1)], [fx.SIFT(2)]
    speech_weights = write_speech_model(Path("speech_model"))
    models["sounds"] += [fx.AudioEmbedder(speech_weights, precision="float32")]
    models["matrix"] += [fx.KMeans(3, random_state=0), fx.TableScaler()]
    clip_weights = write_image_text_model(Path("clip_model"), "clip")
    models["images"] += [fx.ImageTextEmbedder(clip_weights, precision="float32")]
    models["table"] += [fx.Model.of(fx.TablePreparation(), fx.PCA(2, missing="em"))]
    models["tickets"] = [fx.TablePreparation(max_categories=3, text_components=2)]
    tables = {"table": table, "tickets": make_tickets(rng)}
    tables["tickets"].to_csv("tickets.csv", index=False)
    variants = [{"variational": True}, {"sparsity": 0.1}, {"contrastive": 1}]
    models["pixels"] = [
        fx.ConvAutoencoder(2, channels=[2], **input_kind, **training_options)
        for input_kind in variants
    ]
    noise_images = rng.integers(256, size=(2, 9, 9), dtype=np.uint8)
    inputs["textures"] = np.stack(
        [Image.fromarray(noise_image).resize((48, 48)) for noise_image in noise_images]
    )
    inputs["sounds"] = rng.normal(size=(2, 900))
    inputs["pixels"] = rng.integers(256, size=(40, 4, 4), dtype=np.uint8)
    expected_outputs = {}
    for input_kind, estimators in models.items():
        X = (inputs | tables)[input_kind]
        for model_index, model in enumerate(estimators):
            name = f"{input_kind}-{type(model).__name__}" + (
                f"-{model_index}" if input_kind == "pixels" else ""
            )
            fx.save(model.fit(X, y if len(X) == 40 else None), f"{name}.safetensors")
            expected_outputs[name] = model.transform(X)
    np.savez("results.npz", **inputs, **expected_outputs)

    Path("photos/a").mkdir(parents=True)
    for index, pixels in enumerate(inputs["images"]):
        Image.fromarray(pixels).save(f"photos/a/{index}.png")
    for output_name in ("embeddings.parquet", "embeddings.npy"):
        options = ("--weights", "weights.pth", "--layer", "layer1", "--out", output_name)
        options += ("--precision", "float32")
        assert main(["embed", "photos", *options]) == 0
    pd.DataFrame({"id": ["07", "8", "9"], "body": inputs["texts"]}).to_csv("texts.csv", index=False)
    options = ("--weights", "text_model", "--precision", "float32", "--out", "texts.parquet")
    assert main(["embed", "texts.csv", *options]) == 0
    images = {path.name: path.read_bytes() for path in sorted(Path("photos/a").iterdir())}
    write_tar("shards/0.tar", images | {"0.cls": b"3", "bad.png": b"bad"})
    for name, shard in (("archives.parquet", None), ("parts", "0/2"), ("parts", "1/2")):
        fx.embed_dataset("shards", name, model="images-ImageEmbedder.safetensors", shard=shard)
    with (
        patch.object(output, "write_output", side_effect=KeyboardInterrupt),
        suppress(KeyboardInterrupt),
    ):
        fx.embed_dataset("shards", "interrupted.parquet", model="images-ImageEmbedder.safetensors")
    settings_path = Path(".interrupted.parquet.unfinished/settings.json")
    settings_path.write_text(settings_path.read_text().replace(str(Path.cwd()), "."))
    Path("weights.pth").unlink()
    shutil.rmtree(clip_weights)
    shutil.rmtree("text_model"), shutil.rmtree("timm_model"), shutil.rmtree(speech_weights)
    shutil.move("run/checkpoints/last.ckpt", ".")
    shutil.rmtree("run")


if __name__ == "__main__":
    write_stored_files(Path(sys.argv[1]))
