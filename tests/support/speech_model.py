"""Small speech models with seeded weights, in the Hugging Face Hub's layout."""

import torch

_WHISPER_CONFIG = {
    **{"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 16},
    **{"decoder_layers": 0, "decoder_attention_heads": 2, "init_std": 0.2, "vocab_size": 4},
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
}
_WAV2VEC2_CONFIG = {
    **{"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
    **{"conv_dim": [8, 8, 8], "conv_kernel": [40, 7, 4], "conv_stride": [20, 4, 4]},
    **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    **{"intermediate_size": 16, "initializer_range": 0.2},
}


def write_speech_model(directory, model_type="whisper", **settings):
    """Write a model with a head, as most published ones have, and return its directory."""
    import transformers

    is_whisper = model_type == "whisper"
    settings = (_WHISPER_CONFIG if is_whisper else _WAV2VEC2_CONFIG) | settings
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model_class = transformers.AutoModelForCTC
    processor = transformers.Wav2Vec2FeatureExtractor()
    if is_whisper:
        model_class = transformers.AutoModelForSpeechSeq2Seq
        processor = transformers.WhisperFeatureExtractor()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # Zero biases would hide padding that is not masked.
                parameter.normal_(0, 0.2)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)
