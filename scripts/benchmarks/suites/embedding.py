"""Image, text, MFCC and SIFT feature extraction from files."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from common import make_metric_row, make_speed_row, measure_min_time, profile_python, time_call
from PIL import Image
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from suites.embedder import PeerImageDataset

import fx

PACKAGES = ["timm", "sentence-transformers", "librosa", "torchaudio", "opencv-python-headless"]
NETWORKS = {
    "DINOv2-small": "vit_small_patch14_dinov2.lvd142m",
    "ConvNeXt-tiny": "convnext_tiny.fb_in22k_ft_in1k",
    "ResNet50": "resnet50.a1_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "MobileNetV3-large": "mobilenetv3_large_100.ra_in1k",
}
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


def run_suite(config):
    warnings.simplefilter("ignore")
    benchmarks = {
        "networks": benchmark_networks,
        "texts": benchmark_texts,
        "sound": benchmark_audio,
        "sift": benchmark_sift,
        "chinese": benchmark_chinese_lsa,
    }
    for name, benchmark in benchmarks.items():
        if config.name_filter in name:
            yield from benchmark(config)


def compute_min_cosine(actual, expected):
    return (
        (normalize(np.asarray(actual, float)) * normalize(np.asarray(expected, float)))
        .sum(axis=1)
        .min()
    )


def get_target_ratio(device, bfloat16_ratio):
    return bfloat16_ratio if device != "cpu" or torch.cpu._is_avx512_bf16_supported() else "1.2x"


def benchmark_networks(config):
    import timm

    paths = sorted((config.data_directory / "photos").glob("*/*"))
    labels = [path.parent.name for path in paths]
    for title, name in NETWORKS.items():
        embedder_class = fx.ResNet50Embedder if title == "ResNet50" else fx.ImageEmbedder
        embedder = embedder_class(f"timm/{name}", device=config.device)
        size_options = {"img_size": 224} if "dino" in name else {}
        model = timm.create_model(name, pretrained=True, num_classes=0, **size_options).eval()
        model.pretrained_cfg["input_size"] = (3, 224, 224)
        embedder.transform(paths[:2])
        fx_seconds, features = time_call(partial(embedder.transform, paths))
        peer_seconds, expected = time_call(
            partial(PeerImageDataset(paths, model).run_timm_model, config.device, 32)
        )
        accuracies = cross_val_score(KNeighborsClassifier(5), normalize(features), labels, cv=FOLDS)
        note = (
            f"{len(paths) / fx_seconds:.0f} photos/s in {embedder.precision_}; lowest cosine "
            f"{compute_min_cosine(features, expected):.5f}; "
            f"five neighbors name {accuracies.mean():.1%}"
        )
        target_ratio = get_target_ratio(config.device, "2.5x")
        yield make_speed_row(
            f"400 flowers, {title}",
            fx_seconds,
            "timm with a DataLoader",
            peer_seconds,
            target_ratio,
            note,
        )


def benchmark_texts(config):
    from sentence_transformers import SentenceTransformer

    def read_messages():
        lines = (
            (config.data_directory / "text/sms_spam.tsv")
            .read_text("utf-8")
            .rstrip("\n")
            .split("\n")
        )
        return [*zip(*(line.split("\t", 1) for line in lines), strict=True)]

    for name in ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"):
        embedder = fx.TextEmbedder(name, device=config.device)
        peer = SentenceTransformer(name, device=config.device)
        embedder.transform(["warm"]), peer.encode(["warm"])
        fx_seconds, features = time_call(lambda embed=embedder.transform: embed(read_messages()[1]))
        peer_seconds, expected = time_call(
            lambda embed=peer.encode: embed(list(read_messages()[1]))
        )
        is_spam = np.array(read_messages()[0]) == "spam"
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        score = cross_val_score(model, features, is_spam, cv=FOLDS, scoring="f1").mean()
        note = (
            f"{len(is_spam) / fx_seconds:.0f} texts/s in {embedder.precision_}; lowest cosine "
            f"{compute_min_cosine(features, expected):.5f}; spam F1 {score:.3f}"
        )
        workload, target_ratio = (
            f"5,574 messages, {name.partition('/')[2]}",
            get_target_ratio(config.device, "3x"),
        )
        yield make_speed_row(
            workload, fx_seconds, "sentence-transformers", peer_seconds, target_ratio, note
        )


def benchmark_audio(config):
    import librosa
    import soundfile
    import torchaudio

    mel_options = {"n_fft": 400, "hop_length": 160, "n_mels": 40}
    slaney_options = {"norm": "slaney", "mel_scale": "slaney", "pad_mode": "constant"}
    transform = torchaudio.transforms.MFCC(16000, 13, melkwargs=mel_options | slaney_options)
    resamplers = {
        sample_rate: torchaudio.transforms.Resample(sample_rate, 16000)
        for sample_rate in (8000, 16000)
    }

    def compute_librosa_mfcc(path):
        x = librosa.feature.mfcc(
            y=librosa.load(path, sr=16000)[0], sr=16000, n_mfcc=13, **mel_options
        )
        return np.r_[x.mean(axis=1), x.std(axis=1)]

    def compute_torchaudio_mfcc(path):
        samples, sample_rate = soundfile.read(path, dtype="float32")
        return torch.cat(
            torch.std_mean(transform(resamplers[sample_rate](torch.from_numpy(samples))), 1)
        )

    clip_paths = sorted((config.data_directory / "speech").glob("*/*"))
    speech = np.concatenate([librosa.load(path, sr=16000)[0] for path in clip_paths])
    one_hour_path, ten_hour_path = (
        config.temp_directory / "hour.wav",
        config.temp_directory / "hours.wav",
    )
    soundfile.write(one_hour_path, np.resize(speech, 3600 * 16000), 16000)
    mfcc = fx.MFCC(device=config.device)
    for workload, files in (
        ("900 spoken digits", clip_paths),
        ("an hour of speech", [one_hour_path]),
    ):
        features, expected = mfcc.transform(files), np.stack([*map(compute_librosa_mfcc, files)])
        error = (abs(features - expected).max(axis=1) / abs(expected).max(axis=1)).max()
        fx_seconds = measure_min_time(partial(mfcc.transform, files))
        for peer_name, compute_mfcc, target_ratio, note in (
            ("librosa", compute_librosa_mfcc, "3x", f"off by {error:.0e} of the largest value"),
            ("torchaudio", compute_torchaudio_mfcc, "2x", ""),
        ):
            peer_seconds = measure_min_time(
                lambda compute_mfcc=compute_mfcc, files=files: [*map(compute_mfcc, files)]
            )
            yield make_speed_row(
                f"MFCC of {workload}", fx_seconds, peer_name, peer_seconds, target_ratio, note
            )
    with soundfile.SoundFile(ten_hour_path, "w", 16000, 1) as file:
        for _ in range(10):
            file.write(np.resize(speech, 3600 * 16000))
    script = "import sys, fx; fx.MFCC().transform(sys.argv[1])"
    peak_memory_gb = [
        profile_python("-c", script, path).memory_gb for path in (one_hour_path, ten_hour_path)
    ]
    yield make_metric_row(
        "Peak memory of MFCC, one hour and ten", "{:.2f} GB and {:.2f} GB".format(*peak_memory_gb)
    )


def benchmark_sift(config):
    import cv2

    paths = sorted((config.data_directory / "photos").glob("*/*"))

    def compute_opencv_vlad(kmeans):
        detector = cv2.SIFT_create()
        descriptors = (
            detector.detectAndCompute(cv2.imread(str(file), 0), None)[1] for file in paths
        )
        descriptors = [np.sqrt(x / x.sum(axis=1, keepdims=True)) for x in descriptors]
        all_descriptors = np.concatenate(descriptors)
        kmeans.fit(
            all_descriptors[np.random.default_rng(0).permutation(len(all_descriptors))[:64_000]]
        )
        vectors = []
        for x in descriptors:
            assignments = np.eye(64, dtype="f4")[kmeans.predict(x)].T
            residuals = (
                assignments @ x - assignments.sum(axis=1, keepdims=True) * kmeans.cluster_centers_
            )
            vectors.append(normalize(residuals).ravel())
        return normalize(vectors)

    model = fx.SIFT(device=config.device)
    fx_seconds, features = min(
        (time_call(partial(model.fit_transform, paths)) for _ in "12"), key=lambda timing: timing[0]
    )
    for kmeans_class in (KMeans, MiniBatchKMeans):
        peer_seconds = measure_min_time(
            partial(compute_opencv_vlad, kmeans_class(64, random_state=0)), budget=10
        )
        yield make_speed_row(
            "SIFT and VLAD of 400 flowers",
            fx_seconds,
            f"OpenCV and {kmeans_class.__name__}",
            peer_seconds,
            "1.5x",
        )
    rng, crops = np.random.default_rng(0), []
    for path in paths:
        rotated_image = Image.open(path).rotate(rng.uniform(0, 360), Image.Resampling.BICUBIC)
        (width, height), half_size = rotated_image.size, int(0.35 * min(rotated_image.size))
        box = (
            width // 2 - half_size,
            height // 2 - half_size,
            width // 2 + half_size,
            height // 2 + half_size,
        )
        crops.append(rotated_image.crop(box))
    recall = ((model.transform(crops) @ features.T).argmax(axis=1) == np.arange(len(paths))).mean()
    yield make_metric_row(
        "Central crops, turned by any angle, whose source SIFT finds", f"{recall:.1%}", "95%"
    )

    directory = config.data_directory / "graffiti"
    keypoints1, keypoints2 = model.keypoints([directory / "graf1.png", directory / "graf3.png"])
    pairs = cv2.BFMatcher().knnMatch(keypoints1.descriptors, keypoints2.descriptors, k=2)
    matches = np.array(
        [(a.queryIdx, a.trainIdx) for a, b in pairs if a.distance < 0.75 * b.distance]
    )
    homography, _ = cv2.findHomography(
        keypoints1.points[matches[:, 0]], keypoints2.points[matches[:, 1]], cv2.RANSAC, 2
    )
    storage = cv2.FileStorage(str(directory / "H1to3p.xml"), cv2.FILE_STORAGE_READ)
    corners = np.array([[[0, 0], [799, 0], [799, 639], [0, 639]]], float)
    mapped_corners = [
        cv2.perspectiveTransform(corners, transform)
        for transform in (homography, storage.getNode("H13").mat())
    ]
    error = np.linalg.norm(mapped_corners[0] - mapped_corners[1], axis=2).max()
    yield make_metric_row(
        "The graffiti pair's homography, at its worst corner", f"{error:.1f} pixels", "3"
    )


def benchmark_chinese_lsa(config):
    table = pd.read_csv(config.data_directory / "text/chinese_reviews.csv")
    reviews = table.drop(columns="label").iloc[:, 0]
    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(1, 2))
    models = (
        fx.LSA(device=config.device),
        make_pipeline(vectorizer, TruncatedSVD(100, random_state=0)),
    )
    fx_seconds, peer_seconds = (
        measure_min_time(partial(model.fit_transform, reviews)) for model in models
    )
    scores = (
        cross_val_score(
            make_pipeline(estimator, LogisticRegression()), reviews, table["label"], cv=FOLDS
        )
        for estimator in models
    )
    note = "accuracy {:.3f} against {:.3f}".format(*(score.mean() for score in scores))
    yield make_speed_row(
        "LSA-100 of 3,000 Chinese reviews", fx_seconds, "scikit-learn", peer_seconds, note=note
    )
