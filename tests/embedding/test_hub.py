"""All files of a model are downloaded from one commit of a local mock hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from PIL import Image

import fx

OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40


@pytest.fixture
def mock_hub(working_directory, monkeypatch):
    """A mock hub that serves `commits/<commit>` for any repository; `head` is main's commit."""
    hub_state = SimpleNamespace(head=OLD_COMMIT, request_count=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub_state.request_count += 1
            path = unquote(urlsplit(self.path).path)
            is_listing = "/tree/" in path
            revision, _, name = path.split("/tree/" if is_listing else "/resolve/")[1].partition(
                "/"
            )
            commit = hub_state.head if revision == "main" else revision
            commit_directory = working_directory / "commits" / commit
            body = (
                (commit_directory / name).read_bytes()
                if (commit_directory / name).is_file()
                else None
            )
            if is_listing:
                filenames = [
                    file.relative_to(commit_directory).as_posix()
                    for file in commit_directory.rglob("*")
                    if file.is_file()
                ]
                tree_entries = [
                    {"type": "file", "path": n, "size": 1, "oid": "0"} for n in filenames
                ]
                body = json.dumps(tree_entries).encode()
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", str(len(body or b"")))
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            else:
                self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(working_directory / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        client = huggingface_hub.HfApi(endpoint, token=False)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", client.list_repo_files)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        yield hub_state
        server.shutdown()
    huggingface_hub.close_session()


def test_stale_cached_config_is_not_mixed_with_new_weights(
    mock_hub, run_cli, make_timm_model, make_image_files
):
    shutil.copytree(make_timm_model("convnext_atto", mean=[0.1] * 3), f"commits/{OLD_COMMIT}")
    shutil.copytree(make_timm_model("convnext_atto", mean=[0.9] * 3), f"commits/{NEW_COMMIT}")
    huggingface_hub.hf_hub_download("some/model", "config.json")
    mock_hub.head = NEW_COMMIT
    for revision, commit, mean in ((None, NEW_COMMIT, 0.9), (OLD_COMMIT, OLD_COMMIT, 0.1)):
        provenance = fx.ImageEmbedder("some/model", revision=revision).schema_.provenance
        assert provenance.parameters["revision"] == commit
        assert provenance.embedder["preprocessing"]["mean"] == [mean] * 3
    make_image_files(2)
    command = ("embed", "photos", "--weights", "some/model", "--out", "out.parquet")
    run_cli(*command, "--revision", OLD_COMMIT)
    make_image_files(1, start=2)
    assert "(1 now, 2 before)" in run_cli(*command)
    assert fx.read("out.parquet").schema.provenance.parameters["revision"] == OLD_COMMIT
    with pytest.raises(ValueError, match="applies to a name on the hub"):
        fx.ImageEmbedder(f"commits/{OLD_COMMIT}", revision=OLD_COMMIT).fit()


def test_partial_download_is_completed(mock_hub, text_model):
    shutil.copytree(text_model, f"commits/{OLD_COMMIT}")
    for file_path in Path(text_model).rglob("*.*"):
        if file_path.name != "sentence_bert_config.json":
            huggingface_hub.hf_hub_download(
                "some/model", file_path.relative_to(text_model).as_posix()
            )
    assert fx.TextEmbedder("some/model").max_length_ == 32
    mock_hub.request_count = 0
    assert fx.TextEmbedder("some/model").max_length_ == 32
    assert mock_hub.request_count == 0


def test_variant_in_shared_repository_keeps_its_architecture(
    mock_hub, make_timm_model, monkeypatch
):
    model_args = {"embed_dim": 8, "depth": 1, "num_heads": 1}
    architecture, create_model = "vit_base_patch32_clip_quickgelu_224", timm.create_model
    shutil.copytree(
        make_timm_model("vit_base_patch32_clip_224", model_args), f"commits/{OLD_COMMIT}"
    )
    monkeypatch.setattr(
        timm, "create_model", lambda *args, **kwargs: create_model(*args, **kwargs | model_args)
    )
    model = create_model(architecture, num_classes=7, **model_args).eval()
    timm.models.load_checkpoint(model, f"commits/{OLD_COMMIT}/model.safetensors")
    image = Image.linear_gradient("L").convert("RGB")
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    with torch.no_grad():
        expected = model.forward_head(model.forward_features(x), pre_logits=True)
    embedder = fx.ImageEmbedder(f"{architecture}.openai", precision="float32", device="cpu")
    assert embedder.settings_["architecture"] == architecture
    np.testing.assert_allclose(embedder.transform([image]), expected, atol=2e-3)


def test_image_text_model_is_downloaded_once_from_one_commit(mock_hub, image_text_models):
    shutil.copytree(image_text_models["clip"], f"commits/{OLD_COMMIT}")
    expected = fx.ImageTextEmbedder(image_text_models["clip"]).transform_texts(["a fox"])
    embedder = fx.ImageTextEmbedder("someone/clip")
    np.testing.assert_array_equal(embedder.transform_texts(["a fox"]), expected)
    assert embedder.schema_.provenance.parameters["revision"] == OLD_COMMIT
    request_count = mock_hub.request_count
    fx.ImageTextEmbedder("someone/clip").fit()
    assert mock_hub.request_count == request_count
