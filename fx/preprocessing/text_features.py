"""Features of free-text columns, from an LSA for each column or from one embedder for all."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fx.core.extractor import Extractor
from fx.core.state import Fitted, FittedModule
from fx.embedding.base import Embedder
from fx.embedding.registry import get_embedder_class
from fx.exceptions import FxError
from fx.formatting import replace_surrogates
from fx.io.tables.cells import NA_CATEGORIES
from fx.linear.lsa import LSA
from fx.linear.tokenization import TermTokenizer
from fx.typing import JsonDict

_MAX_TEXT_COUNT = 20_000  # distinct texts to fit an LSA to
_MAX_TERM_COUNT = 30_000  # bounds the model size, which is 8 bytes per term and component


class TextEncoder(FittedModule):
    """`embedder_spec` has the class and parameters of the embedder, or is None for LSA."""

    suffixes = Fitted[list[list[str]]]("For each column, the suffix of each feature's name.")

    def __init__(self, column_count: int, embedder_spec: JsonDict | None) -> None:
        super().__init__()
        self.column_count, self.embedder_spec = column_count, embedder_spec

    def fit(self, columns: Sequence[pd.Series], embedder: Embedder | None, width: int) -> Self:
        """Copy `embedder`, or else fit up to `width` LSA components to each of `columns`."""
        models: list[Extractor]
        if embedder is None:
            models = [_fit_lsa(column, width) for column in columns]
        else:
            models = [copy.deepcopy(embedder)]
        self._models = nn.ModuleList(models)
        self._set_buffers(anchor=torch.empty(0))
        names = (self.get_model(i).get_feature_names_out() for i in range(len(columns)))
        self.suffixes = [[f"_{name}" for name in column_names] for column_names in names]
        return self

    def get_model(self, number: int) -> Any:
        return self._models[0 if self.embedder_spec else number]

    def encode(self, number: int, codes: np.ndarray, texts: list[str]) -> Tensor:
        """Return the features of column `number`, given the result of `factorize_texts`."""
        return torch.from_numpy(self.get_model(number).transform(texts or [""])[codes])

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Load the models first, because an embedder without state would download its weights.
        spec = self.embedder_spec
        models = [create_embedder(spec)] if spec else [LSA() for _ in range(self.column_count)]
        for number, model in enumerate(models):
            key = f"{prefix}_models.{number}."
            model.load_state_dict({k[len(key) :]: v for k, v in state.items() if k.startswith(key)})
        self._models = nn.ModuleList(models)
        super()._load_from_state_dict(state, prefix, *args)


def create_embedder(spec: JsonDict) -> Any:
    return get_embedder_class(spec["class"])(**spec["parameters"])


def factorize_texts(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each cell's code and the texts, which are trimmed, and "" for a missing value."""

    def normalize_text(value: object) -> str:
        text = value.strip() if isinstance(value, str) else "" if pd.isna(value) else str(value)
        return "" if len(text) < 5 and text.lower() in NA_CATEGORIES else replace_surrogates(text)

    codes, uniques = pd.factorize(column, use_na_sentinel=False)
    return codes, [*map(normalize_text, uniques.tolist())]


def hash_texts(codes: np.ndarray, texts: list[str]) -> Tensor:
    """Return a hash of each cell's text as a float64, or NaN if it is missing."""
    array = np.array(texts, object)
    hashes = pd.util.hash_array(array, categorize=False) >> np.uint64(11)
    return torch.from_numpy(np.where(array == "", np.nan, hashes)[codes])


def _fit_lsa(column: pd.Series, width: int) -> LSA:
    texts = sorted(set(factorize_texts(column)[1]) - {""})
    texts = texts[:: len(texts) // _MAX_TEXT_COUNT + 1]
    terms: set[str] = set()
    recurring_terms: set[str] = set()
    for text in texts:
        text_terms = set(TermTokenizer("auto").extract_terms(text))
        recurring_terms |= terms & text_terms
        terms |= text_terms
        if len(recurring_terms) >= width:
            break
    if not terms:
        raise FxError(f"the text column {column.name!r} has no words in the training rows")
    # A term of one text would count toward a training row's norm, but is unknown in a new row.
    min_df, width = (
        2 if recurring_terms else 1,
        min(width, len(texts), len(recurring_terms or terms)),
    )
    max_features = max(_MAX_TERM_COUNT, width)
    return LSA(width, min_df=min_df, max_features=max_features, device="cpu").fit(texts)
