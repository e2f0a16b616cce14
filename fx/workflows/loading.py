"""The loading of features that the workflows on neighbors share."""

from fx.collection import Collection, load_collection, load_features
from fx.core.layout import Layout
from fx.core.parameters import Device
from fx.io.discovery import Location
from fx.io.options import ReadOptions
from fx.model import ModelLike, resolve_model


def prepare_collection(
    location: Location,
    options: ReadOptions,
    model: ModelLike,
    device: Device,
    *,
    fit_steps: bool = True,
) -> Collection:
    """Load all rows with `model`. Without one, `fit_steps` fits the default steps of the data."""
    dataset, steps = load_features(location, options, resolve_model(model, device), device)
    collection = load_collection(dataset, steps, "all", device)
    collection = collection.fit_default_steps() if fit_steps else collection
    require_finite_values(collection)
    dataset.log_summary(collection.steps if model is None else ())
    return collection


def require_finite_values(collection: Collection) -> None:
    """Raise FxError for the first NaN or infinite number that no step would impute or report."""
    schema = collection.source.schema
    if not (schema.is_table or schema.is_text):
        for batch in collection.source:
            layout = Layout.from_values(batch.values)
            layout.require_finite(layout.to_matrix(batch, "fx"))
