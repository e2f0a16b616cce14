"""Visual words: k-means on local descriptors, and VLAD or bag-of-words pooling."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fx.cluster.solver import solve_kmeans
from fx.linalg.matmul import sum_by_cluster
from fx.neighbors.lloyd import WeightedRows
from fx.runtime.memory import get_chunk_size

_MAX_ITERATIONS = 30


def compute_root_sift(descriptors: Tensor) -> Tensor:
    """Return unit vectors whose dot product is the Hellinger kernel of `descriptors`."""
    return F.normalize(descriptors.float(), p=1, dim=1).sqrt()


def fit_codebook(x: Tensor, word_count: int, seed: int) -> Tensor:
    """Return `word_count` k-means centers of the descriptors `x`."""
    rows = WeightedRows.from_tensor(x, word_count)
    return solve_kmeans(rows, word_count, seed, max_iter=_MAX_ITERATIONS).means.to(x.dtype)


def encode_vlad(x: Tensor, words: Tensor) -> Tensor:
    """Return the residual sum per word, normalized per word to downweight repeated textures."""
    sums, counts = _assign_words(x, words)
    residuals = F.normalize(sums - counts[:, None] * words, dim=1, eps=1e-4)
    return F.normalize(residuals.flatten(), dim=0)


def encode_bag(x: Tensor, words: Tensor) -> Tensor:
    """Return the square root of the fraction of descriptors assigned to each word."""
    return F.normalize(_assign_words(x, words)[1].sqrt(), dim=0)


def _assign_words(x: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum and count of the rows nearest to each word."""
    sums, counts = torch.zeros_like(words), words.new_zeros(len(words))
    offsets = words.square().sum(dim=1)
    for chunk in x.split(get_chunk_size(max(words.shape), x.device, reused=True)) if len(x) else ():
        labels = torch.addmm(offsets, chunk, words.T, alpha=-2).min(dim=1).indices
        chunk_sums, chunk_counts = sum_by_cluster(chunk, labels, len(words))
        sums, counts = sums + chunk_sums, counts + chunk_counts
    return sums, counts
