"""Accuracy of audio features on spoken digits, and memory for long recordings.

On two cores, Whisper's full window takes over ten minutes. Use --only to choose a part.
"""

import numpy as np
import soundfile
from common import make_metric_row, profile_python
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import fx

PACKAGES = ["transformers"]
EMBEDDERS = {  # The padding and the layer were chosen on takes 46 to 49, which are not scored.
    "MFCC": fx.MFCC(),
    "Whisper-tiny": fx.AudioEmbedder("openai/whisper-tiny"),
    "Whisper-base": fx.AudioEmbedder(),
    "wav2vec2-base, layer 6": fx.AudioEmbedder("facebook/wav2vec2-base-960h", layer=6),
    "the full window of the default model": fx.AudioEmbedder(padding_seconds=30),
}


def run_suite(config):
    paths = sorted((config.data_directory / "speech").glob("*/*"))
    for title, embedder in EMBEDDERS.items():
        if config.name_filter in title:
            features = embedder.set_params(device=config.device).transform(paths)
            yield from score_features(title, features, paths)
    if config.name_filter in "memory":
        yield measure_memory(paths, config.temp_directory / "recording.wav")


def score_features(title, features, paths):
    digits = [path.parent.name for path in paths]
    speakers, takes = zip(*(path.stem.split("_") for path in paths), strict=True)
    splits = (
        list(LeaveOneGroupOut().split(paths, groups=speakers)),
        PredefinedSplit([0 if int(take) < 5 else -1 for take in takes]),
    )
    classifiers = {"logistic regression": LogisticRegression(max_iter=1000)}
    if title == "MFCC":
        classifiers["an RBF SVM"] = SVC(C=10)
    for name, classifier in classifiers.items():
        model = make_pipeline(StandardScaler(), classifier)
        scores = (cross_val_score(model, features, digits, cv=split).mean() for split in splits)
        yield make_metric_row(
            f"Digits named by {name} on {title}",
            "{:.1%} with each speaker held out, {:.1%} with speakers mixed".format(*scores),
            "" if title == "MFCC" else "95%",
        )


def measure_memory(paths, recording_path):
    speech, peaks_gb = np.concatenate([soundfile.read(p, dtype="int16")[0] for p in paths]), []
    script = "import sys, fx; fx.AudioEmbedder('openai/whisper-tiny').transform(sys.argv[1])"
    for minutes in (12, 120):
        soundfile.write(recording_path, np.resize(speech, minutes * 60 * 8000), 8000)
        peaks_gb.append(profile_python("-c", script, recording_path).memory_gb)
    return make_metric_row(
        "Peak memory of Whisper-tiny, 12 minutes and two hours",
        "{:.2f} GB and {:.2f} GB".format(*peaks_gb),
    )
