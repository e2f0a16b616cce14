"""A small sentence-transformers model in the standard Hugging Face Hub layout."""

import json
import string

import torch


def write_sentence_model(directory):
    from transformers import BertConfig, BertModel, BertTokenizer

    characters = [*string.ascii_lowercase, *string.digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *":.,", *characters]
    tokens += [f"##{character}" for character in characters]
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    size_options = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 64}
    layer_options = {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(
            BertConfig(vocab_size=len(tokens), **size_options, **layer_options)
        ).save_pretrained(directory)
    module_paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    config_files = {
        "modules.json": [
            {
                "idx": index,
                "name": str(index),
                "path": path,
                "type": f"sentence_transformers.models.{module_type}",
            }
            for index, (module_type, path) in enumerate(module_paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 32, "do_lower_case": False},
        "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True},
    }
    (directory / "1_Pooling").mkdir()
    for file_name, content in config_files.items():
        (directory / file_name).write_text(json.dumps(content))
    return directory
