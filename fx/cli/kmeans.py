"""fx fit kmeans"""

from fx.cluster.kmeans import KMeans
from fx.collection import load_collection, load_features
from fx.embedding.base import Embedder
from fx.formatting import format_list, pluralize
from fx.io.datasets import Split
from fx.io.discovery import Location
from fx.io.options import ReadOptions
from fx.model import Model
from fx.typing import JsonDict


def fit_kmeans(
    parameters: JsonDict, location: Location, options: ReadOptions, split: Split
) -> Model:
    """Return k-means after the steps that prepare a table or texts. Items are embedded first."""
    device = parameters.get("device", "auto")
    dataset, steps = load_features(location, options, None, device)
    collection = load_collection(dataset, steps, split, device).fit_default_steps(standardize=False)
    kmeans = KMeans(standardize=collection.source.schema.is_table).set_params(**parameters)
    kmeans.fit(collection.steps.transform_source(collection.source.get_local_shard()))
    dataset.log_summary(collection.steps)
    # The model records an embedder's settings, from which it is restored.
    return Model.of(*(step for step in collection.steps if not isinstance(step, Embedder)), kmeans)


def format_clusters(kmeans: KMeans) -> str:
    sizes = [f"{size:.10g}" for size in kmeans.cluster_sizes_]
    title = f"KMeans: {pluralize(len(sizes), 'cluster')} with inertia {kmeans.inertia_:.6g}"
    return f"{title}, of sizes {format_list(sizes)}"
