"""Conversion of state that an earlier version stored to the current names and layout.

Attribute and class names are keys in model files and checkpoints, so a rename needs an entry in
`RENAMED_KEYS`. A state dict has no version number, so a class must never reuse an old key. The keys
of an embedder's state are its public `settings_`, which outputs record, and are never renamed.
"""

from typing import Any

from fx.typing import JsonDict

RENAMED_KEYS: dict[str, dict[str, str]] = {
    # By the class that declares them. Buffers start with an underscore.
    "BaseAutoencoder": {"brightest": "max_value", "binary": "is_binary"},
    "FittedAutoencoder": {"white": "data_range", "pca_error": "pca_validation_error"},
    "MomentExtractor": {"coarse": "in_float32"},
    "PCA": {"_share": "_variance_ratio"},
    "BatchedPCA": {"_share": "_variance_ratio"},
    "LSA": {"_share": "_variance_ratio"},
    "LDA": {"_share": "_variance_ratio", "_centres": "_centroids"},
    "Selector": {"verdicts": "results", "_kept": "_support"},
    "ChainSelector": {"entropy": "target_entropy"},
    "Neighbors": {"unit": "scale", "probes": "n_probes", "_centres": "_centroids"},
    "NeighborEmbedding": {
        "float64": "is_float64",
        "recall": "neighbor_recall",
        "steps": "n_iter",
        "_centres": "_centroids",
        "_unit": "_scale",
    },
    "TSNE": {"kl": "kl_divergence"},
    "TablePreparation": {
        "unused": "unused_names",
        "sparse": "sparse_names",
        "has_gaps": "has_missing_values",
    },
    # Format 2 had one level of fields. A dot separates the part from its field.
    "Schema": {
        "decimals": "dialect.decimals",
        "separator": "dialect.separator",
        "money": "dialect.currency_columns",
        "missing": "dialect.na_values",
        "ignore_flags": "dialect.ignore_flags",
        "first_index": "dialect.first_index",
        "pixel_range": "dialect.pixel_range",
        "target": "target.name",
        "target_kind": "target.kind",
        "weight_column": "target.weight_column",
        "cased_classes": "target.cased_classes",
        "origin": "provenance",
    },
    # Lightning stores a callback's state under the name of its class.
    "Trainer": {"KeepBest": "BestWeightsCallback"},
}


def get_renamed_keys(owner: type) -> dict[str, str]:
    """Return the current name of each old key of the class `owner` and of its bases."""
    key_maps = (RENAMED_KEYS.get(base.__name__, {}) for base in owner.__mro__)
    return {old_key: new_key for key_map in key_maps for old_key, new_key in key_map.items()}


def migrate_attributes(owner: type, attributes: JsonDict) -> JsonDict:
    """Return the stored `Fitted` attributes of an instance of `owner` in the current format."""
    attributes = _rename_keys(attributes, get_renamed_keys(owner))
    if any(base.__name__ == "Selector" for base in owner.__mro__):
        for selection_result in attributes.get("results", {}).values():
            if "value" not in selection_result:  # Formats 1 and 2 stored the reason as text.
                selection_result["reason"], selection_result["value"] = _parse_drop_reason(
                    selection_result["reason"]
                )
    if "origin" in attributes:  # Format 1 stored only this field of the schema.
        attributes["schema"] = {"origin": attributes.pop("origin")}
    if "schema" in attributes and "dialect" not in attributes["schema"]:
        schema: JsonDict = {"dialect": {}}
        for key, value in _rename_keys(attributes["schema"], RENAMED_KEYS["Schema"]).items():
            section, _, name = key.partition(".")
            schema[section] = schema.get(section, {}) | {name: value} if name else value
        attributes["schema"] = schema
    return attributes


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Convert the callback states of a Lightning checkpoint in place."""
    callback_states = _rename_keys(checkpoint.get("callbacks", {}), RENAMED_KEYS["Trainer"])
    if state := callback_states.get("BestWeightsCallback"):
        state.setdefault("loss", state["error"])  # Format 1 stored only the error.
    checkpoint["callbacks"] = callback_states


def _parse_drop_reason(reason_text: str | None) -> tuple[str | None, float | None]:
    """Return the `reason` and `value` of the `SelectionResult` that `reason_text` describes."""
    match (reason_text or "").split():
        case ["not", "clearly", "above", "chance"]:
            return "chance", None
        case ["not", "among", "the", "best", rank]:
            return "rank", int(rank)
        case ["correlation" | "VIF" as reason, statistic]:
            return reason, float(statistic)
    return reason_text, None


def _rename_keys[T](mapping: dict[str, T], new_keys: dict[str, str]) -> dict[str, T]:
    return {new_keys.get(key, key): value for key, value in mapping.items()}
