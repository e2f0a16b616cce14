"""Padded batches of the passages of many texts, and the way back to one vector per text."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fx.embedding.text.network import PADDING_ID
from fx.embedding.text.passages import Passage


class PassageBatches:
    """Batches of up to `max_tokens`, of passages of similar length to minimize padding.

    `passages` has a list for each text. Every passage has `empty_length` tokens besides its own.
    """

    def __init__(self, passages: list[list[Passage]], empty_length: int, max_tokens: int) -> None:
        tokens = [passage.token_ids for passage in chain.from_iterable(passages)]
        self.batches, self._rows = batch_by_length(tokens, max_tokens)
        lengths = np.fromiter(map(len, tokens), np.int64)
        self._weights = torch.from_numpy((lengths - empty_length).clip(min=1))
        self._bounds = [0, *accumulate(map(len, passages))]

    def average_passages(self, features: Tensor, *, should_normalize: bool) -> Tensor:
        """Return each text's length-weighted mean of `features`, which has all batches' rows."""
        features = features[self._rows]
        vectors = features[self._bounds[:-1]]
        for index, (start, end) in enumerate(pairwise(self._bounds)):
            if end - start > 1:
                weights = self._weights[start:end, None].to(features)
                mean = (features[start:end] * weights).sum(dim=0) / weights.sum()
                vectors[index] = F.normalize(mean, dim=0) if should_normalize else mean
        return vectors


def batch_by_length(
    tokens: Sequence[Sequence[int]], max_tokens: int, padding_id: int = PADDING_ID
) -> tuple[list[Tensor], Tensor]:
    """Return padded batches of similar lengths, and the row of each of `tokens` within them all."""
    order = np.argsort(-np.fromiter(map(len, tokens), np.int64), kind="stable")
    batches, start = [], 0
    while start < len(order):
        end = start + max(1, max_tokens // max(1, len(tokens[order[start]])))
        batches.append(pad_tokens([tokens[index] for index in order[start:end]], padding_id))
        start = end
    return batches, torch.from_numpy(order.argsort())


def pad_tokens(tokens: Sequence[Sequence[int]], padding_id: int = PADDING_ID) -> Tensor:
    lengths = np.fromiter(map(len, tokens), np.int64)
    batch = np.full((len(tokens), lengths.max(initial=1)), padding_id)
    is_token = np.arange(batch.shape[1]) < lengths[:, None]
    batch[is_token] = np.fromiter(chain.from_iterable(tokens), np.int64)
    return torch.from_numpy(batch)
