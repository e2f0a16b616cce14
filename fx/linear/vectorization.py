"""Sparse document-term matrices, as scikit-learn's vectorizers define them."""

from bisect import bisect_left
from itertools import chain
from numbers import Integral

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from fx.core.batch import Batch
from fx.core.layout import find_columns
from fx.exceptions import FxError
from fx.formatting import replace_surrogates
from fx.linear.tokenization import TermTokenizer


def extract_documents(batch: Batch, column: str | None = None) -> list[str] | None:
    """Return the batch's texts, with "" for a missing value, or None if it holds a matrix."""
    values = batch.values
    if isinstance(values, pd.DataFrame):
        if values.shape[1] > 1 and column is not None:
            column_names = [str(name) for name in values.columns]
            values = values.iloc[:, find_columns([column], column_names, batch.source_name)]
        values = values.to_numpy()
    if not isinstance(values, np.ndarray) or values.shape[1:] not in ((), (1,)):
        return None
    values = values.ravel()
    na_mask = pd.isna(values)
    if not len(values) or not (na_mask.all() or any(isinstance(v, str) for v in values)):
        return None
    pairs = zip(values, na_mask, strict=True)
    return ["" if is_na else replace_surrogates(str(value)) for value, is_na in pairs]


def _tokenize_texts(texts: list[str], tokenizer: TermTokenizer) -> tuple[np.ndarray, sp.csr_array]:
    """Return the sorted distinct terms in `texts`, and their counts in each text.

    Arrow splits on whitespace, so that the slow regular expression runs once per distinct word. If
    terms can span whitespace, it runs on entire texts instead.
    """
    text_array = pa.array(texts, pa.large_string())
    if tokenizer.spans_whitespace:
        words = pa.ListArray.from_arrays(np.arange(len(texts) + 1, dtype=np.int32), text_array)
    else:
        words = pc.utf8_split_whitespace(text_array)
    word_codes = words.flatten().dictionary_encode()
    word_terms = [tokenizer.extract_terms(word) for word in word_codes.dictionary.to_pylist()]
    terms = pa.array(chain.from_iterable(word_terms), pa.large_string()).dictionary_encode()
    order = pc.sort_indices(terms.dictionary).to_numpy()
    term_indices = order.argsort()[terms.indices.to_numpy()]
    word_indices = word_codes.indices.to_numpy()
    word_counts = _build_counts(word_indices, words.offsets.to_numpy(), len(word_terms))
    term_counts = _build_counts(term_indices, np.cumsum([0, *map(len, word_terms)]), len(order))
    return terms.dictionary.to_numpy(zero_copy_only=False)[order], word_counts @ term_counts


def _build_counts(column_indices: np.ndarray, offsets: np.ndarray, n_columns: int) -> sp.csr_array:
    dtype = np.int32 if len(column_indices) < 2**31 else np.int64
    csr_arrays = (np.ones(len(column_indices)), column_indices.astype(dtype), offsets.astype(dtype))
    return sp.csr_array(csr_arrays, shape=(len(offsets) - 1, n_columns))


def build_vocabulary(
    texts: list[str],
    tokenizer: TermTokenizer,
    min_df: float,
    max_df: float | None,
    max_features: int | None,
) -> tuple[list[str], sp.csr_array]:
    """Return the sorted vocabulary and the document-term count matrix."""
    terms, counts = _tokenize_texts(texts, tokenizer)
    doc_frequency = np.bincount(counts.indices, minlength=len(terms))
    df_limits = (min_df, 1.0 if max_df is None else max_df)
    min_count, max_count = (n if isinstance(n, Integral) else n * len(texts) for n in df_limits)
    indices = np.flatnonzero((doc_frequency >= min_count) & (doc_frequency <= max_count))
    if max_features is not None:
        order = np.argsort(-counts.sum(axis=0)[indices], kind="stable")
        indices = np.sort(indices[order[:max_features]])
    if not len(indices):
        raise FxError("the texts have no terms, or min_df, max_df and stop_words leave none")
    counts = counts if len(indices) == len(terms) else counts[:, indices]
    return terms[indices].tolist(), counts.sorted_indices()


def count_terms(texts: list[str], tokenizer: TermTokenizer, vocabulary: list[str]) -> sp.csr_array:
    """Return the document-term count matrix of `texts` for a sorted `vocabulary`."""
    terms, counts = _tokenize_texts(texts, tokenizer)
    indices = [min(bisect_left(vocabulary, term), len(vocabulary) - 1) for term in terms]
    is_known = np.array(
        [vocabulary[i] == term for i, term in zip(indices, terms, strict=True)], bool
    )
    column_indices = np.array(indices, np.int64)[is_known]
    term_to_column = _build_counts(column_indices, np.r_[0, is_known.cumsum()], len(vocabulary))
    return (counts @ term_to_column).sorted_indices()


def compute_tfidf(counts: sp.csr_array, idf: np.ndarray) -> sp.csr_array:
    """Multiply `counts` by `idf`, and L2-normalize each nonempty row."""
    tfidf = counts.copy()
    tfidf.data *= idf[tfidf.indices]
    tfidf.data /= np.repeat(np.sqrt(tfidf.power(2).sum(axis=1)), np.diff(tfidf.indptr))
    return tfidf
