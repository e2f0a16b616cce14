"""Feature extraction for images, audio, tables and text."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fx.autoencoders.estimators import Autoencoder as Autoencoder
    from fx.autoencoders.estimators import ConvAutoencoder as ConvAutoencoder
    from fx.autoencoders.estimators import DenseAutoencoder as DenseAutoencoder
    from fx.autoencoders.training.module import AutoencoderModule as AutoencoderModule
    from fx.cluster.kmeans import KMeans as KMeans
    from fx.embedding.audio.embedder import AudioEmbedder as AudioEmbedder
    from fx.embedding.audio.mfcc import MFCC as MFCC
    from fx.embedding.image.embedder import ImageEmbedder as ImageEmbedder
    from fx.embedding.image.resnet_embedder import ResNet50Embedder as ResNet50Embedder
    from fx.embedding.image.sift import SIFT as SIFT
    from fx.embedding.image_text.embedder import ImageTextEmbedder as ImageTextEmbedder
    from fx.embedding.text.embedder import TextEmbedder as TextEmbedder
    from fx.exceptions import FxError as FxError
    from fx.io.datasets import read as read
    from fx.linear.batched_pca import BatchedPCA as BatchedPCA
    from fx.linear.lda import LDA as LDA
    from fx.linear.lsa import LSA as LSA
    from fx.linear.pca import PCA as PCA
    from fx.linear.scaling import TableScaler as TableScaler
    from fx.manifold.tsne import TSNE as TSNE
    from fx.manifold.umap import UMAP as UMAP
    from fx.model import Model as Model
    from fx.model import load as load
    from fx.model import save as save
    from fx.neighbors.estimator import Neighbors as Neighbors
    from fx.onnx_export import export as export
    from fx.preprocessing.table_preparation import TablePreparation as TablePreparation
    from fx.reports.training import sweep as sweep
    from fx.selection.chain import ChainSelector as ChainSelector
    from fx.selection.information_gain import InformationGainSelector as InformationGainSelector
    from fx.selection.information_gain import information_gain as information_gain
    from fx.selection.merger import CorrelationMerger as CorrelationMerger
    from fx.selection.sepcor import SEPCOR as SEPCOR
    from fx.selection.vif import VIFSelector as VIFSelector
    from fx.selection.vif import vif as vif
    from fx.viz import plot as plot
    from fx.workflows.batch_embedder import BatchEmbedder as BatchEmbedder
    from fx.workflows.classification import classify_images as classify_images
    from fx.workflows.comparison import compare_methods as compare_methods
    from fx.workflows.drift import detect_drift as detect_drift
    from fx.workflows.embedding import embed_dataset as embed_dataset
    from fx.workflows.findings import find_duplicates as find_duplicates
    from fx.workflows.findings import find_label_errors as find_label_errors
    from fx.workflows.findings import find_outliers as find_outliers
    from fx.workflows.inspection import inspect_dataset as inspect_dataset
    from fx.workflows.sampling import select_samples as select_samples
    from fx.workflows.selection import select_features as select_features
    from fx.workflows.similarity import find_similar as find_similar

__version__ = "0.1.0"

# The block above is the only list of public names. They are imported on first use, so that
# `import fx` loads no unused dependency.
_MODULE_BY_NAME = {
    node.names[0].name: str(node.module)
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and str(node.module).startswith("fx.")
}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("fx.viz.plot")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'fx' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULE_BY_NAME[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
