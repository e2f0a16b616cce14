"""Lookup and download of a speech model's files, and the settings that they state."""

from pathlib import Path
from typing import Self

from fx.embedding import hub
from fx.embedding.transformers_models import ModelFiles, sanitize_config
from fx.exceptions import FxError
from fx.typing import JsonDict

_MODEL_TYPES = (
    *("whisper", "wav2vec2", "hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat"),
)

_PREPROCESSOR_FILE = "preprocessor_config.json"
_PROCESSOR_FILE = "processor_config.json"  # A saved processor nests the same settings in it.

# The preprocessor settings that fx applies, with transformers' defaults.
_WAV2VEC2_SETTINGS = {"sampling_rate": 16000, "do_normalize": True}
_WHISPER_SETTINGS = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160}
# fx applies no other value of these.
_FIXED_WHISPER_SETTINGS = {"dither": 0, "padding_value": 0, "padding_side": "right"}


class SpeechModel(ModelFiles):
    """The files of Whisper or of a model of the wav2vec2 family."""

    @classmethod
    def from_name(cls, name: str, revision: str | None) -> Self:
        if hub.is_local_path(name):
            hub.require_no_revision(name, revision)
            return cls(name, Path(name).expanduser())
        location = (name, revision, "config.json")
        snapshot = hub.Snapshot.from_cache(*location) or hub.Snapshot.from_hub(*location)
        cls(name, snapshot.directory).read_config()  # Refuse another model before the download.
        snapshot = hub.fetch_model(name, revision, [_PREPROCESSOR_FILE, _PROCESSOR_FILE])
        return cls(name, snapshot.directory, snapshot.commit)

    def read_config(self) -> JsonDict:
        """Return config.json, or raise if it describes no supported architecture."""
        config = super().read_config()
        if (model_type := config.get("model_type")) not in _MODEL_TYPES:
            raise FxError(
                f"{self.name} has model_type={model_type!r}, and a network for sounds should be "
                f"one of {', '.join(_MODEL_TYPES)}"
            )
        return sanitize_config(config)

    def read_preprocessing(self, *, is_whisper: bool) -> JsonDict:
        """Return the preprocessor settings that fx applies, or raise for any that it does not."""
        settings = hub.read_json(self.directory / _PROCESSOR_FILE).get("feature_extractor")
        if not (settings := settings or hub.read_json(self.directory / _PREPROCESSOR_FILE)):
            raise FileNotFoundError(f"{self.name} has no {_PREPROCESSOR_FILE}")
        for key, value in _FIXED_WHISPER_SETTINGS.items() if is_whisper else ():
            if settings.get(key, value) != value:
                raise FxError(f"{self.name} sets {key}={settings[key]!r}, which fx does not apply")
        defaults = _WHISPER_SETTINGS if is_whisper else _WAV2VEC2_SETTINGS
        return {key: settings.get(key, value) for key, value in defaults.items()}
