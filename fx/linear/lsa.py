"""Latent semantic analysis."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from numpy.typing import ArrayLike
from pydantic import Field
from torch import Tensor

from fx.core.batch import Batch
from fx.core.layout import Layout
from fx.core.matrix_extractor import MatrixExtractor
from fx.core.parameters import Count, Device, UnitInterval, to_builtin
from fx.core.schema import Schema
from fx.core.source import Source, as_source
from fx.core.state import Fitted, expose_buffer
from fx.exceptions import FxError
from fx.linalg.eigen import EIGH_RTOL, normalize_signs
from fx.linalg.moments import Moments
from fx.linear.projection import project_rows, reconstruct_rows
from fx.linear.solvers import run_sparse_solver
from fx.linear.tokenization import Analyzer, TermTokenizer, make_tokenizer
from fx.linear.vectorization import build_vocabulary, compute_tfidf, count_terms, extract_documents
from fx.runtime.arrays import as_float
from fx.typing import DataLike, JsonDict

NgramLength = Annotated[int, Field(ge=1, le=10)]


class LSA(MatrixExtractor):
    """Truncated SVD of the document-term matrix of texts, or of a given matrix as is.

    Texts are a list, a Series, or a data frame with one column. A word is a run of two or more
    letters or digits with their combining marks, normalized and lowercased. `forward` takes the
    matrix that `term_matrix` returns.

    Args:
        n_components: The number of components to keep.
        analyzer: The token unit: word or char. auto uses words, but character unigrams and
            bigrams in scripts without spaces, such as Chinese, Japanese and Thai.
        ngram_range: The minimum and maximum number of words, or characters, in a term.
        weighting: tfidf applies IDF weights and L2 normalization; count uses raw counts.
        min_df: Ignore terms that occur in fewer texts than this count or fraction.
        max_df: Ignore terms that occur in more texts than this count or fraction. 1 is a
            count, and 1.0 a fraction.
        max_features: Keep only this many terms, the most frequent.
        stop_words: Words to ignore, or english for scikit-learn's list of common ones.
        device: Where to fit: auto, cpu or cuda.

    Attributes:
        components_: Unit axes, shape (components, terms).
        singular_values_: The singular value of each component.
        explained_variance_, explained_variance_ratio_: Each feature's variance, and its fraction
            of the total.
        terms_: The vocabulary, sorted; None after fitting a matrix.

    Examples:
        >>> lsa = fx.LSA(2).fit(["cats chase mice", "mice fear cats", "stocks fall", "stocks rise"])
        >>> lsa.top_terms().iloc[1, 0]
        'stocks'
        >>> lsa.transform(["mice chase cats"]).shape
        (1, 2)
    """

    reads_text = _accepts_sparse = True

    _components: Tensor
    _singular: Tensor
    _variance: Tensor  # Absent in format 1, as is the variance ratio.
    _variance_ratio: Tensor
    _idf: Tensor  # present if terms are weighted by it
    _terms = Fitted[list[str] | None]()
    _analysis = Fitted[JsonDict](default={})
    _text_column = Fitted[str | None](default=None)

    def __init__(
        self,
        n_components: Count = 100,
        *,
        analyzer: Analyzer = "auto",
        ngram_range: Annotated[Sequence[NgramLength], Field(min_length=2, max_length=2)] = (1, 1),
        weighting: Literal["tfidf", "count"] = "tfidf",
        min_df: Count | UnitInterval = 1,
        max_df: Count | UnitInterval | None = None,
        max_features: Count | None = None,
        stop_words: Literal["english"] | Sequence[str] | None = None,
        device: Device = "auto",
    ) -> None:
        super().__init__()
        self.n_components = n_components
        self.analyzer = analyzer
        self.ngram_range = ngram_range
        self.weighting = weighting
        self.min_df = min_df
        self.max_df = max_df
        self.max_features = max_features
        self.stop_words = stop_words
        self.device = device

    components_ = expose_buffer("_components", "Unit axes, shape (components, terms).")
    singular_values_ = expose_buffer("_singular", "The singular value of each component.")
    explained_variance_ = expose_buffer("_variance", "The variance of each feature.")
    explained_variance_ratio_ = expose_buffer("_variance_ratio", "Fractions of the total variance.")
    terms_ = Fitted[list[str] | None]("The vocabulary, sorted; None after fitting a matrix.")

    @property
    def schema_(self) -> Schema:
        """The input schema of the fitted model: a text column or a matrix."""
        if self._terms is None:
            return super().schema_
        return replace(super().schema_, shape=(), kinds={self._text_column or "": "text"})

    def forward(self, x: Tensor) -> Tensor:
        self.ensure_ready()
        return project_rows(x, None, self._components)

    def get_export_error(self) -> str | None:
        return "ONNX cannot tokenize texts" if self.terms_ is not None else None

    def inverse_transform(self, X: DataLike) -> Any:
        """Reconstruct dense rows of term weights from the features `X`."""
        layout = Layout((len(self.singular_values_),))
        return self._transform_batches(partial(reconstruct_rows, None, self._components), X, layout)

    def term_matrix(self, texts: DataLike) -> sp.csr_array:
        """Return the term weights of `texts`, shape (texts, terms). Unknown terms are ignored."""
        return self._vectorize_batch(self._make_source(texts).collect()).values

    def top_terms(self, n: int = 10) -> pd.DataFrame:
        """Return the `n` terms with the largest absolute weight, with one row per component."""
        names = np.array(self.terms_ or self._get_input_names(), dtype=object)
        indices = self._components.abs().topk(min(n, len(names))).indices.cpu().numpy()
        return pd.DataFrame(names[indices], index=self.get_feature_names_out())

    def _get_output_names(self, input_features: object) -> list[str]:
        return [f"lsa{index}" for index in range(len(self._components))]

    def _should_use_gpu(self, n_samples: int, n_features: int) -> bool:
        return n_samples >= 20_000

    def _make_source(self, X: DataLike, y: ArrayLike | None = None) -> Source:
        if isinstance(X, str):
            raise FxError("X should be a list of texts, not one text")
        return as_source(X, y)

    def _record_input_schema(self, source: Source) -> None:
        values = source.head.values
        if extract_documents(source.head.take_rows(slice(100))) is None:
            super()._record_input_schema(source)
            self._terms = None
        else:  # `_fit` sets the vocabulary and the input shape.
            self._terms, self._names = [], None
            self._text_column = str(values.columns[0]) if isinstance(values, pd.DataFrame) else None

    def _fit(self, source: Source) -> None:
        if source.is_distributed:
            raise FxError("LSA runs in one process")
        batch = source.collect()
        if self._terms is None:
            x = self._validate_batch(batch).values
            x = x if sp.issparse(x) else sp.csr_array(as_float(x).cpu().numpy())
        else:
            tokenizer = make_tokenizer(self.analyzer, self.ngram_range, self.stop_words)
            vocabulary_limits = (self.min_df, self.max_df, self.max_features)
            texts = extract_documents(batch, self._text_column)
            assert texts is not None
            terms, x = build_vocabulary(texts, tokenizer, *vocabulary_limits)
            self._analysis = to_builtin(asdict(tokenizer))
            self._terms, self._shape = terms, [len(terms)]
            if self.weighting == "tfidf":
                doc_frequency = np.bincount(x.indices, minlength=len(terms))
                idf = np.log((1 + len(texts)) / (1 + doc_frequency)) + 1  # smoothed
                self._set_buffers(idf=torch.from_numpy(idf).to(self.device_))
                x = compute_tfidf(x, idf)
        if self.n_components > min(x.shape):
            raise FxError(
                f"n_components={self.n_components} is too large: it must be at most the smaller "
                f"of n_samples={x.shape[0]} and its terms, n_features={x.shape[1]}"
            )
        eigvals, components = run_sparse_solver(x, None, None, self.n_components, self.device_)
        eigvals = torch.where(eigvals > EIGH_RTOL * eigvals[0], eigvals, 0.0)
        # Store in term-major order, in which a sparse product reads them.
        self._set_buffers(
            components=normalize_signs(components).T.contiguous().T, singular=eigvals.sqrt()
        )
        # As in TruncatedSVD, these are variances about the mean, although the SVD is not centered.
        moments = Moments.from_sparse(x).to(self.device_)
        variance = (eigvals / x.shape[0] - (components @ moments.mean).square()).clamp(min=0)
        total_var = (moments.squares.sum() / x.shape[0]).clamp(min=1e-300)
        self._set_buffers(variance=variance, variance_ratio=variance / total_var)

    def _validate_batch(
        self, batch: Batch, layout: Layout | None = None, *, check_finite: bool = True
    ) -> Batch:
        if layout is None and self._terms is not None:
            batch = self._vectorize_batch(batch)
        return super()._validate_batch(batch, layout, check_finite=check_finite)

    def _vectorize_batch(self, batch: Batch) -> Batch:
        texts = extract_documents(batch, self._text_column)
        if texts is None:
            return batch
        if self._terms is None:
            raise FxError("this LSA was fitted on a matrix, so it has no vocabulary")
        term_counts = count_terms(texts, TermTokenizer(**self._analysis), self._terms)
        if "_idf" not in self._buffers:
            return batch.replace_values(term_counts)
        return batch.replace_values(compute_tfidf(term_counts, self._idf.cpu().numpy()))
