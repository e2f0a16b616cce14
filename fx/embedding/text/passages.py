"""Splitting of texts into passages that a model reads whole."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from fx.embedding.text.tokenizer import StoredTokenizer
from fx.exceptions import FxError

MAX_CHARACTERS_PER_TOKEN = 1000
"""A text with more characters than this for each allowed token is too long, whatever its tokens."""

_TEXTS_PER_CALL = 1024  # The tokenizer's encodings take about 100 bytes per token.
_BOUNDARY_PATTERNS = [  # by preference: the end of a paragraph, sentence, line or word
    re.compile(pattern)
    for pattern in (
        r"\n\r?\n",
        r"[.!?\u061f\u0964][\"')\u201d]?\s|[\u3002\uff01\uff1f]",
        r"\n",
        r"\s",
    )
]


class Passage(NamedTuple):
    """The characters of a text from `start` to `end`, and the model's input for them."""

    start: int
    end: int
    token_ids: Sequence[int]
    is_truncated: bool


@dataclass(frozen=True)
class PassageSplitter:
    """`encode_texts` adds the prompt and special tokens, and truncates at `max_length`."""

    encode_texts: Callable[[Sequence[str]], list[Any]]
    tokenizer: StoredTokenizer
    max_length: int

    @property
    def empty_length(self) -> int:
        """The number of prompt tokens and special tokens, which every passage has."""
        return len(self.encode_texts([""])[0].ids)

    def truncate_texts(self, texts: Sequence[str]) -> list[Passage]:
        """Return each text as one passage."""
        max_characters = MAX_CHARACTERS_PER_TOKEN * self.max_length
        encodings = chain.from_iterable(map(self.encode_texts, batched(texts, _TEXTS_PER_CALL)))
        return [
            Passage(0, size, array("i", x.ids), bool(x.overflowing) or size > max_characters)
            for size, x in zip(map(len, texts), encodings, strict=True)
        ]

    def split_texts(self, texts: Sequence[str]) -> list[list[Passage]]:
        """Return the passages of each text. A text that fits is one passage.

        A passage may have more tokens on its own than within its text, and is then split again.
        """
        passages = [[passage] for passage in self.truncate_texts(texts)]
        long_texts = {
            i: x for i, x in enumerate(texts) if passages[i][0].is_truncated and len(x) > 1
        }
        if not long_texts:
            return passages
        if (max_tokens := self.max_length - self.empty_length) < 1:
            raise FxError(f"the prompt leaves no room for a text in max_length={self.max_length}")
        token_starts = self._find_token_starts(list(long_texts.values()))
        spans = [
            (index, start, end)
            for (index, text), starts in zip(long_texts.items(), token_starts, strict=True)
            for start, end in _choose_spans(text, starts, max_tokens)
        ]
        for index in long_texts:
            passages[index] = []
        span_passages = self.split_texts([texts[index][start:end] for index, start, end in spans])
        for (index, offset, _), parts in zip(spans, span_passages, strict=True):
            passages[index] += [
                Passage(p.start + offset, p.end + offset, p.token_ids, p.is_truncated)
                for p in parts
            ]
        return passages

    def _find_token_starts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the offsets of each text's tokens. A block without any counts as one token."""
        size, encode_batch = MAX_CHARACTERS_PER_TOKEN, self.tokenizer.non_truncating.encode_batch
        blocks = (
            text[start : start + size] for text in texts for start in range(0, len(text), size)
        )
        encodings = chain.from_iterable(
            encode_batch(batch, add_special_tokens=False)
            for batch in batched(blocks, _TEXTS_PER_CALL)
        )
        for text in texts:
            starts = array("q")
            for offset in range(0, len(text), size):
                starts.extend([offset + start for start, _ in next(encodings).offsets] or [offset])
            yield np.asarray(starts)


def _choose_spans(text: str, token_starts: np.ndarray, max_tokens: int) -> list[tuple[int, int]]:
    """Split `text` at least once, and return the parts' offsets without surrounding whitespace."""
    cuts, first_token = [0], 0
    while (remaining := len(token_starts) - first_token) > max_tokens or len(cuts) == 1:
        token_count = min(max_tokens, remaining * 2 // 3)  # The last passage is not a fragment.
        earliest, latest = (
            min(max(int(token_starts[first_token + count]), cuts[-1] + 1), len(text) - 1)
            for count in (token_count // 2, token_count)
        )
        if latest <= cuts[-1]:  # The remaining tokens are the bytes of one character.
            break
        cuts.append(_find_boundary(text, earliest, latest))
        first_token = int(token_starts.searchsorted(cuts[-1]))
    spans = []
    for start, end in pairwise([*cuts, len(text)]):
        if part := text[start:end].lstrip():
            spans.append((end - len(part), end - len(part) + len(part.rstrip())))
    return spans or [(0, 0)]


def _find_boundary(text: str, earliest: int, latest: int) -> int:
    """Return the last offset in the range at which a passage can best end."""
    for pattern in _BOUNDARY_PATTERNS:
        if ends := [match.end() for match in pattern.finditer(text, earliest, latest)]:
            return ends[-1]
    return latest
