"""Search in long texts, and the time that they take."""

import ast
import sysconfig
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from common import make_metric_row, time_call
from suites.embedding import compute_min_cosine

import fx

PACKAGES = ["sentence-transformers"]
WORD_COUNTS = range(300, 701)  # The model reads about 170 words of these documents.
QUERY_WORD_COUNTS = (20, 60)


def run_suite(config):
    warnings.simplefilter("ignore")
    embedder, documents = fx.TextEmbedder(device=config.device).fit(), read_documents()
    benchmarks = {
        "short": partial(benchmark_short_texts, config),
        "search": partial(benchmark_search, documents),
        "length": partial(benchmark_length, documents),
    }
    for name, benchmark in benchmarks.items():
        if config.name_filter in name:
            yield from benchmark(embedder)


def read_documents():
    """Return the docstrings of each module of the standard library that has enough of them."""
    root, documents = Path(sysconfig.get_path("stdlib")), []
    node_types = (ast.Module, ast.ClassDef, ast.FunctionDef)
    for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages"):
            nodes = [n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, node_types)]
            nodes.sort(key=lambda node: getattr(node, "lineno", 0))
            documents.append("\n\n".join(filter(None, map(ast.get_docstring, nodes))))
    return [document for document in documents if len(document.split()) in WORD_COUNTS][:100]


def benchmark_short_texts(config, embedder):
    from sentence_transformers import SentenceTransformer

    texts = (config.data_directory / "text/sms_spam.tsv").read_text("utf-8").split("\n")[:300]
    expected = SentenceTransformer(embedder.weights, device=config.device).encode(texts)
    cosine = compute_min_cosine(embedder.transform(texts), expected)
    yield make_metric_row(
        "Lowest cosine of 300 short texts with the peer", f"{cosine:.5f}", "0.999"
    )


def benchmark_search(documents, embedder):
    """Search with consecutive words from a random position in each document's second half."""
    truncating_embedder = fx.TextEmbedder(long_texts="truncate", device=embedder.device)
    owners, passages = zip(
        *(
            (index, documents[index][start:end])
            for index, spans in enumerate(embedder.split_passages(documents))
            for start, end in spans
        ),
        strict=True,
    )
    indices, rng = np.arange(len(documents)), np.random.default_rng(0)
    collections = {
        "truncated": (truncating_embedder.transform(documents), indices),
        "mean": (embedder.transform(documents), indices),
        "by passage": (embedder.transform(passages), np.array(owners)),
    }
    for word_count in QUERY_WORD_COUNTS:
        queries = []
        for words in map(str.split, documents * 2):
            start = rng.integers(len(words) // 2, len(words) - word_count)
            queries.append(" ".join(words[start : start + word_count]))
        query_vectors, expected = embedder.transform(queries), np.tile(indices, 2)
        recalls = [
            f"{name} {(labels[(query_vectors @ vectors.T).argmax(axis=1)] == expected).mean():.1%}"
            for name, (vectors, labels) in collections.items()
        ]
        description = (
            f"Queries of {word_count} words from the second half that rank their document first "
            f"of {len(documents)}"
        )
        yield make_metric_row(description, ", ".join(recalls), "90%")


def benchmark_length(documents, embedder):
    text, sizes = "\n\n".join(documents), (20_000, 60_000, 180_000)
    embedder.transform([text[:5000]])
    rates = [time_call(partial(embedder.transform, [text[:size]]))[0] / size for size in sizes]
    yield make_metric_row(
        "Microseconds per character of one text of 20,000, 60,000 and 180,000",
        ", ".join(f"{rate * 1e6:.0f}" for rate in rates),
        "equal",
    )
