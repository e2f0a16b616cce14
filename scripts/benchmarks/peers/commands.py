"""A baseline script for each fx command. Each job imports only the libraries that it needs.

commands.py JOB DATA OUT [MODEL]
"""

import sys


def read_table(input_path):
    import pandas as pd

    table = pd.read_csv(input_path)
    return table, table.pop("label")


def fit_and_save_model(model, x, y, output_path):
    import joblib

    joblib.dump(model.fit(x, y), output_path)


def fit_pca(input_path, output_path):
    from sklearn.decomposition import PCA

    fit_and_save_model(PCA(3), *read_table(input_path), output_path)


def fit_incremental_pca(input_path, output_path):
    from sklearn.decomposition import IncrementalPCA

    fit_and_save_model(IncrementalPCA(3), *read_table(input_path), output_path)


def fit_lda(input_path, output_path):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    fit_and_save_model(LinearDiscriminantAnalysis("eigen"), *read_table(input_path), output_path)


def fit_gain_selector(input_path, output_path):
    from sklearn.feature_selection import SelectKBest, mutual_info_classif

    fit_and_save_model(SelectKBest(mutual_info_classif, k=3), *read_table(input_path), output_path)


def fit_lsa(input_path, output_path):
    from pathlib import Path

    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(TfidfVectorizer(), TruncatedSVD(100, algorithm="arpack"))
    fit_and_save_model(model, Path(input_path).read_text("utf-8").splitlines(), None, output_path)


def transform_table(input_path, output_path, model_path):
    import joblib
    import pandas as pd

    x, y = read_table(input_path)
    pd.DataFrame(joblib.load(model_path).transform(x)).assign(label=y).to_csv(
        output_path, index=False
    )


def update_model(input_path, output_path, model_path):
    import joblib

    joblib.dump(joblib.load(model_path).partial_fit(read_table(input_path)[0]), output_path)


def save_plot(output_path, draw):
    from matplotlib.figure import Figure

    figure = Figure(dpi=130)
    draw(figure.subplots())
    figure.savefig(output_path, format="png")


def plot_tsne(input_path, output_path):
    from openTSNE import TSNE

    x, y = read_standardized_table(input_path)
    points = TSNE(n_jobs=-1).fit(x)
    save_plot(output_path, lambda ax: ax.scatter(*points.T, c=y, s=3))


def read_standardized_table(input_path):
    x, y = read_table(input_path)
    return ((x - x.mean()) / x.std()).to_numpy(), y


def plot_umap(input_path, output_path):
    from umap import UMAP

    x, y = read_standardized_table(input_path)
    points = UMAP(compatibility_layout=False).fit_transform(x)
    save_plot(output_path, lambda ax: ax.scatter(*points.T, c=y, s=3))


def find_similar_rows(input_path, output_path):
    x, y = read_standardized_table(input_path)
    y.iloc[((x - x[10]) ** 2).sum(axis=1).argsort()[:11]].to_csv(output_path)


def inspect_dataset(input_path, output_path):
    """Find label errors, outliers and duplicates. Unlike fx, this does not plot a map."""
    from cleanlab import Datalab

    x, y = read_standardized_table(input_path)
    datalab = Datalab({"label": y}, label_name="label")
    datalab.find_issues(features=x, issue_types={"label": {}, "outlier": {}, "near_duplicate": {}})
    datalab.get_issues().to_csv(output_path)


def build_column_transformer():
    from sklearn.compose import ColumnTransformer, make_column_selector
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder

    text_columns = make_column_selector(dtype_exclude="number")
    encoder = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    transformer = ColumnTransformer([("text", encoder, text_columns)], remainder=SimpleImputer())
    return transformer.set_output(transform="pandas")


def score_linear_model(x_train, x_test, y_train, y_test):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model = make_pipeline(StandardScaler(), LogisticRegression())
    return model.fit(x_train, y_train).score(x_test, y_test)


def select_features(input_path, output_path):
    """Prune, rank and write columns, then cross-validate each size on at most 20,000 rows."""
    import numpy as np
    from feature_engine.selection import DropCorrelatedFeatures
    from sklearn.feature_selection import mutual_info_classif
    from sklearn.model_selection import StratifiedKFold
    from sklearn.pipeline import make_pipeline

    def rank_columns(x, y):
        pipeline = make_pipeline(build_column_transformer(), DropCorrelatedFeatures(threshold=0.9))
        features = pipeline.fit_transform(x)
        return pipeline, features.columns[np.argsort(-mutual_info_classif(features, y))]

    x, y = read_table(input_path)
    pipeline, ranking = rank_columns(x, y)
    pipeline.transform(x)[ranking[:10]].to_csv(f"{output_path}.csv", index=False)
    x, y, scores = x[:20_000], y[:20_000], []
    for fold in StratifiedKFold(5).split(x, y):
        pipeline, ranking = rank_columns(x.iloc[fold[0]], y[fold[0]])
        x_train, x_test = (pipeline.transform(x.iloc[indices]) for indices in fold)
        subsets = (ranking[:feature_count] for feature_count in (1, 2, 3, 5, 10, 20, None))
        scores.append(
            [
                score_linear_model(
                    x_train[subset], x_test[subset], *(y[indices] for indices in fold)
                )
                for subset in subsets
            ]
        )
    save_plot(output_path, lambda ax: ax.plot(np.mean(scores, axis=0)))


def compare_methods(input_path, output_path):
    """Score six methods at two dimensions in three folds of up to 9,000 rows, and plot them."""
    import numpy as np
    from sklearn.cluster import FeatureAgglomeration
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.feature_selection import SelectKBest, mutual_info_classif
    from sklearn.model_selection import StratifiedKFold
    from sklearn.neural_network import MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    (x, y), scores, losses = (array[:9000] for array in read_table(input_path)), [], []
    for train_indices, test_indices in StratifiedKFold(3, shuffle=True).split(x, y):
        labels, pipeline = (
            (y.iloc[train_indices], y.iloc[test_indices]),
            make_pipeline(build_column_transformer(), StandardScaler()),
        )
        x_train, x_test = (
            pipeline.fit_transform(x.iloc[train_indices]),
            pipeline.transform(x.iloc[test_indices]),
        )
        feature_pairs = [(x_train, x_test)]
        for k in (2, 8):
            for model in (
                PCA(k),
                LinearDiscriminantAnalysis(n_components=min(k, 3)),
                SelectKBest(k=k),
                SelectKBest(mutual_info_classif, k=k),
                FeatureAgglomeration(k),
            ):
                feature_pairs.append(
                    (model.fit_transform(x_train, labels[0]), model.transform(x_test))
                )
            network = MLPRegressor(hidden_layer_sizes=(512, 256, k, 256, 512), max_iter=20)
            network.fit(x_train.astype("f4"), x_train.astype("f4"))
            codes = [x_train, x_test]
            for weights, bias in zip(network.coefs_[:3], network.intercepts_, strict=False):
                codes = [(array @ weights + bias).clip(min=0) for array in codes]
            feature_pairs.append(codes)
        scores.append(
            [
                [scorer(*pair, *labels) for scorer in (score_linear_model, score_boosted_trees)]
                for pair in feature_pairs
            ]
        )
        losses.append(
            [
                ((test_features @ np.linalg.lstsq(train_features, x_train)[0] - x_test) ** 2).mean()
                for train_features, test_features in feature_pairs
            ]
        )
    save_plot(f"{output_path}.scores", lambda ax: ax.plot(np.mean(scores, axis=0)))
    save_plot(
        f"{output_path}.views",
        lambda ax: [ax.scatter(*projection.T[:2]) for _, projection in feature_pairs[1:7]],
    )
    save_plot(output_path, lambda ax: ax.plot(np.mean(losses, axis=0)))


def score_boosted_trees(x_train, x_test, y_train, y_test):
    """Score LightGBM with the same model size as fx uses."""
    from lightgbm import LGBMClassifier

    params = {"n_estimators": 50, "learning_rate": 0.15, "num_leaves": 15, "max_bin": 63}
    return LGBMClassifier(**params, verbosity=-1).fit(x_train, y_train).score(x_test, y_test)


def train_autoencoder(input_path, output_path):
    """Train on the digits with a plain loop, and log to TensorBoard once."""
    import torch
    from models import Autoencoder
    from sklearn.datasets import load_digits
    from torch.utils.tensorboard import SummaryWriter

    x = (load_digits().data / 16).astype("f4")
    model = Autoencoder((64,), 8, 200, "cpu").fit(x[360:])
    with SummaryWriter(f"{output_path}.logs") as writer:
        writer.add_scalar("test", model.reconstruction_error(x[:360]).mean())
    torch.save(model.network.state_dict(), output_path)


def embed_images(input_path, output_path, weights):
    from pathlib import Path

    import pandas as pd
    import timm
    import torch
    from PIL import Image

    overlay = {"pretrained_cfg_overlay": {"file": weights}}
    model = timm.create_model("resnet50.a1_in1k", True, num_classes=0, **overlay).eval()
    model.to(memory_format=torch.channels_last)
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(map(str, Path(input_path).iterdir()))
    with torch.no_grad():
        embeddings = [
            model(preprocess(Image.open(path).convert("RGB"))[None])[0].numpy() for path in paths
        ]
    pd.DataFrame({"path": paths, "embedding": embeddings}).to_parquet(output_path)


JOBS = {
    "pca": fit_pca,
    "incremental": fit_incremental_pca,
    "lda": fit_lda,
    "gain": fit_gain_selector,
    "lsa": fit_lsa,
    "transform": transform_table,
    "update": update_model,
    "tsne": plot_tsne,
    "umap": plot_umap,
    "similar": find_similar_rows,
    "inspect": inspect_dataset,
    "select": select_features,
    "compare": compare_methods,
    "train": train_autoencoder,
    "embed": embed_images,
}

if __name__ == "__main__":
    JOBS[sys.argv[1]](*sys.argv[2:])
