"""Small random vision models in transformers' layout on the Hugging Face Hub."""

import string

import torch

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE = {"height": 32, "width": 32}


def save_random_model(create_model, directory):
    """Save a model whose weights, including biases and norms, are far from their defaults."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = create_model()
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / parameter[None][0].numel() ** 0.25 / 2)
    model.save_pretrained(directory)


def write_image_text_model(directory, model_type):
    """Write a `clip` or `siglip` model with a character vocabulary, and return its path."""
    import transformers
    from tokenizers import Tokenizer, models, processors

    tokens = ["<unk>", "<pad>", *" .", *string.ascii_lowercase, "<eos>"]
    eos_id = len(tokens) - 1
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <eos>", special_tokens=[("<eos>", eos_id)]
    )
    transformers.TokenizersBackend(
        tokenizer_object=tokenizer, pad_token="<pad>", do_lower_case=True
    ).save_pretrained(directory)
    sizes = SIZES | {"intermediate_size": 32}
    token_ids = {"vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": eos_id}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=sizes | token_ids | {"max_position_embeddings": 32},
        vision_config=sizes | {"image_size": 32, "patch_size": 8 if model_type == "clip" else 7},
        projection_dim=12,
    )
    save_random_model(lambda: transformers.AutoModel.from_config(config), directory)
    if model_type == "clip":
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    else:
        processor = transformers.SiglipImageProcessor(size=SQUARE)
    processor.save_pretrained(directory)
    return str(directory)


def write_vision_model(directory, model_type):
    """Write an image classifier of `model_type`, and return its path."""
    import transformers

    options = SIZES | {"image_size": 32, "patch_size": 8}
    processor = transformers.BitImageProcessor(size={"shortest_edge": 39}, crop_size=SQUARE)
    if model_type == "vit":
        options["intermediate_size"] = 32
        processor = transformers.ViTImageProcessor(size=SQUARE)
    elif model_type == "resnet":
        options = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    config = transformers.AutoConfig.for_model(model_type, **options)
    model_class = transformers.AutoModelForImageClassification
    save_random_model(lambda: model_class.from_config(config), directory)
    processor.save_pretrained(directory)
    return str(directory)
