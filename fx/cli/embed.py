"""fx embed"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

import fx
from fx.cli.common import parse_workflow_arguments, print_info
from fx.cli.options import get_options
from fx.exceptions import FxError
from fx.formatting import format_tensorboard_hint
from fx.workflows.embedding import embed_dataset

_SHARED_HELP = {
    "weights": "A hub name, directory or file: a timm or transformers model for images, by default "
    "ResNet50; CLIP or SigLIP to search them by words; a sentence-transformers model for texts, "
    "by default all-MiniLM-L6-v2; or a Whisper or wav2vec2 model for audio, by default mfcc.",
    "revision": "The commit, branch or tag of a model on the hub.",
    "pooling": "For images: average, max, gem, token or none; by default the network's own.",
    "layer": "For images, the names of submodules; for a speech network, the number of layers.",
    "precision": "auto (reduced precision if the hardware supports it) or float32.",
    "device": "The device: auto, cpu or cuda.",
}


def main(arguments: Sequence[str]) -> None:
    embedder_classes = {"images": fx.ImageEmbedder, "texts": fx.TextEmbedder, "audio": fx.MFCC}
    embedder_classes["speech networks"] = fx.AudioEmbedder
    groups = {title: get_options(cls) for title, cls in embedder_classes.items()}
    # The embedder depends on the data, so only it can reject a value.
    raw_groups = {
        title: {name: replace(option, validator=TypeAdapter(Any)) for name, option in group.items()}
        for title, group in groups.items()
    }
    options = {name: option for group in raw_groups.values() for name, option in group.items()}
    shared_options = {k: replace(options[k], help=v, default=None) for k, v in _SHARED_HELP.items()}
    types = {"out": Path, "model": Path | None, "logdir": Path | None, "shard": str | None}
    kwargs = parse_workflow_arguments(
        "embed", arguments, embed_dataset, types, embedder=shared_options, **raw_groups
    )
    for name, value in kwargs.items():
        for option in (group[name] for group in groups.values() if name in group):
            with suppress(FxError):
                kwargs[name] = option.parse_value(value, option.flag)
    print_info(f"{embed_dataset(**kwargs)}\nSaved {kwargs['out']}")
    if "logdir" in kwargs:
        print_info(format_tensorboard_hint(kwargs["logdir"]))
