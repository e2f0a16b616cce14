"""Seeded inputs that several suites use."""

import json

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits, load_sample_images

from fx.embedding.image.weights import DEFAULT_WEIGHTS


def make_matrix(row_count, column_count, dtype="f4"):
    """Return a rank-20 signal plus noise, with a nonzero mean."""
    rng = np.random.default_rng(7)
    signal = (
        rng.normal(size=(row_count, 20))
        * np.linspace(2, 0.5, 20)
        @ rng.normal(size=(20, column_count))
    )
    return (signal + rng.normal(size=(row_count, column_count)) + 3).astype(dtype)


def make_frame(x):
    return pd.DataFrame(x).add_prefix("c")


def make_correlated_frame(row_count, column_count):
    """Return a frame of correlated groups of about five columns, with per-column noise levels."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((row_count, column_count // 5))
    noise = rng.standard_normal((row_count, column_count)) * rng.uniform(0.1, 0.6, column_count)
    return make_frame(factors[:, rng.integers(column_count // 5, size=column_count)] + noise)


def make_labels(x):
    """Return four classes that are determined by the first two columns of `x`."""
    score = np.asarray(x)[:, :2].sum(axis=1)
    return np.digitize(score, np.quantile(score, [0.25, 0.5, 0.75]))


def make_mixed_table(row_count, column_count):
    """Return correlated columns with 2% missing values, five categorical columns, and labels."""
    rng, frame = np.random.default_rng(1), make_correlated_frame(row_count, column_count).round(4)
    labels = make_labels(frame + rng.normal(size=frame.shape))
    frame = frame.mask(rng.random(frame.shape) < 0.02)
    for category_count in (2, 3, 5, 8, 12):
        frame[f"kind{category_count}"] = np.array([f"k{index}" for index in range(category_count)])[
            rng.integers(category_count, size=row_count)
        ]
    return frame, labels


def make_documents(document_count):
    """Return 40-word texts on 200 topics, from a Zipf-distributed vocabulary of 50,000."""
    rng, frequencies = np.random.default_rng(0), 1 / np.arange(1, 50_001)
    word_ids = rng.choice(50_000, (document_count, 40), p=frequencies / frequencies.sum())
    topics = rng.choice(200, document_count, p=frequencies[20:220] / frequencies[20:220].sum())
    word_ids[:, 25:] = (word_ids[:, 25:] + 240 * topics[:, None] + 1000) % 50_000
    vocabulary = np.array([f"w{index}" for index in range(50_000)], object)
    return [" ".join(words) for words in vocabulary[word_ids]]


def make_digit_images(image_count):
    """Return randomly warped scikit-learn digits as 28×28 uint8 images, and their labels."""
    digits, generator = load_digits(), torch.Generator().manual_seed(0)
    indices = np.arange(image_count) % len(digits.target)
    inputs = torch.from_numpy(digits.images[indices, None] / 16).float()
    transforms = 1.4 * torch.eye(2, 3) + 0.12 * torch.randn(image_count, 2, 3, generator=generator)
    grid = torch.nn.functional.affine_grid(
        transforms, (image_count, 1, 28, 28), align_corners=False
    )
    warped_images = torch.nn.functional.grid_sample(inputs, grid, align_corners=False)[:, 0]
    return ((2 * warped_images - 0.5).clamp(0, 1) * 255).byte().numpy(), digits.target[indices]


def warp_images(images, device):
    """Return uint8 images of 28×28, each after a slight random affine warp on `device`."""
    generator, warped_chunks = torch.Generator().manual_seed(0), []
    for chunk in torch.from_numpy(images).split(100_000):
        transforms = torch.eye(2, 3) + 0.08 * torch.randn(len(chunk), 2, 3, generator=generator)
        pixels = chunk.to(device)[:, None].float()
        grid = torch.nn.functional.affine_grid(
            transforms.to(device), pixels.shape, align_corners=False
        )
        warped_pixels = torch.nn.functional.grid_sample(pixels, grid, align_corners=False)
        warped_chunks.append(warped_pixels[:, 0].round().byte().cpu())
    return torch.cat(warped_chunks).numpy()


def make_messages(message_count):
    """Return texts of about 20 words, whose frequencies follow Zipf's law, and their vocabulary."""
    rng, frequencies = np.random.default_rng(0), 1 / np.arange(1, 30_001)
    letters = np.array([*"abcdefghijklmnopqrstuvwxyz"])
    word_lengths = 2 + np.log2(np.arange(1, 30_001)).astype(int) // 2
    vocabulary = np.array(["".join(rng.choice(letters, length)) for length in word_lengths], object)
    word_counts = rng.lognormal(2.8, 0.6, message_count).astype(int) + 1
    words = rng.choice(vocabulary, word_counts.sum(), p=frequencies / frequencies.sum())
    texts = [" ".join(text_words) for text_words in np.split(words, word_counts.cumsum()[:-1])]
    return texts, [*dict.fromkeys(vocabulary)]


def write_minilm(directory, words):
    """Write a model with all-MiniLM-L6-v2's architecture, random weights and these tokens."""
    from transformers import BertConfig, BertModel, BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    size_options = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    torch.manual_seed(0)
    BertModel(BertConfig(**size_options, num_attention_heads=12)).save_pretrained(directory)
    module_paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"name": module_type, "path": path, "type": f"sentence_transformers.models.{module_type}"}
        for module_type, path in module_paths.items()
    ]
    pooling_config = {"word_embedding_dimension": 384, "pooling_mode_mean_tokens": True}
    (directory / "1_Pooling").mkdir()
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling_config))
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
    return directory


def write_jpegs(directory, image_count):
    """Write `image_count` 500×375 crops of scikit-learn's sample images. Return their paths."""
    rng, images = np.random.default_rng(0), load_sample_images().images
    for index in range(image_count):
        top, left = rng.integers([50, 140])
        pixels = images[index % 2][top : top + 375, left : left + 500]
        Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=90)
    return [directory / f"{index}.jpg" for index in range(image_count)]


def get_resnet_weights(directory):
    """Return a weights file and whether it is pretrained. Random weights have the same speed."""
    import huggingface_hub
    import timm

    try:
        huggingface_hub.hf_hub_download(DEFAULT_WEIGHTS, "config.json")
        return huggingface_hub.hf_hub_download(DEFAULT_WEIGHTS, "model.safetensors"), True
    except OSError:
        torch.manual_seed(0)
        model = timm.create_model("resnet50.a1_in1k")
        save_file(model.state_dict(), directory / "model.safetensors")
        (directory / "config.json").write_text(json.dumps({"pretrained_cfg": model.pretrained_cfg}))
        return str(directory / "model.safetensors"), False
