"""Tokenization of text in any script into terms."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

from fx.exceptions import FxError

Analyzer = Literal["auto", "word", "char"]

_WORD_PATTERN = re.compile(r"\w\w+")
_WHITESPACE_PATTERN = re.compile(r"\s\s+")
# Soft hyphens, joiners and variation selectors affect only how a word is rendered.
_INVISIBLE_PATTERN = re.compile("[\u00ad\u200c\u200d\u2060\ufe00-\ufe0f\ufeff]")
_UNSPACED_SCRIPTS = (  # the scripts that put no spaces between words
    "\u0e01-\u0e30\u0e32\u0e40-\u0e46\u0e81-\u0eb0\u0eb2\u0ebd-\u0ec6"  # Thai and Lao
    "\u1000-\u102a\u1780-\u17b3"  # Myanmar and Khmer
    "\u3005-\u3007\u3041-\u3096\u309d-\u309f\u30a1-\u30fa\u30fc-\u30ff"  # kana
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
)


@dataclass(frozen=True)
class TermTokenizer:
    """Tokenizer settings. A model stores them, so that its tokenization never changes.

    "plain" is the behavior of format 1 models: runs of letters and digits, without normalization.
    """

    analyzer: Analyzer | Literal["plain"] = "plain"
    ngram_range: Sequence[int] = (1, 1)
    stop_words: Sequence[str] = ()

    @property
    def spans_whitespace(self) -> bool:
        return self.analyzer == "char" or self.ngram_range[1] > 1

    def extract_terms(self, text: str) -> list[str]:
        min_n, max_n = self.ngram_range
        if self.analyzer == "char":
            return _make_ngrams(_WHITESPACE_PATTERN.sub(" ", normalize_text(text)), min_n, max_n)
        ngrams: list[str] = []
        if self.analyzer == "plain" or text.isascii():
            words = _WORD_PATTERN.findall(text.lower())
        elif self.analyzer == "word":
            words = _get_patterns().word.findall(normalize_text(text))
        else:
            text, patterns = normalize_text(text), _get_patterns()
            text = self._stop_pattern.sub(" ", text) if self._stop_pattern else text
            for unspaced_run in patterns.unspaced_run.findall(text):
                # Single characters are uninformative, so these scripts always get bigrams.
                ngrams += _make_ngrams(
                    patterns.character.findall(unspaced_run), min_n, max(max_n, 2)
                )
            words = patterns.word.findall(patterns.unspaced_run.sub(" ", text))
        words = [word for word in words if word not in self._stop_set] if self.stop_words else words
        return (words if max_n == 1 else _make_ngrams(words, min_n, max_n, " ")) + ngrams

    @cached_property
    def _stop_set(self) -> frozenset[str]:
        return frozenset(self.stop_words)

    @cached_property
    def _stop_pattern(self) -> re.Pattern[str] | None:
        words = sorted(filter(_get_patterns().unspaced_run.fullmatch, self.stop_words), key=len)
        return re.compile("|".join(reversed(words))) if words else None


def make_tokenizer(
    analyzer: Analyzer, ngram_range: Sequence[int], stop_words: str | Iterable[str] | None
) -> TermTokenizer:
    """Create a tokenizer from the parameters of `LSA`."""
    if ngram_range[0] > ngram_range[1]:
        raise FxError(f"ngram_range should go from low to high; got {ngram_range!r}")
    if stop_words is None:
        return TermTokenizer(analyzer, ngram_range)
    if analyzer == "char":
        raise FxError("stop_words does not apply with analyzer='char'")
    words = [stop_words] if isinstance(stop_words, str) else [*stop_words]
    if words == ["english"]:
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        words = [*ENGLISH_STOP_WORDS]
    # Tokenize the stop words too: "don't" must remove the term "don".
    terms = {t for word in words for t in _get_patterns().letters.findall(normalize_text(word))}
    return TermTokenizer(analyzer, ngram_range, sorted(terms))


def normalize_text(text: str) -> str:
    """Lowercase `text`, and normalize accents, ligatures and full-width letters (NFKC)."""
    if not text.isascii():
        text = _INVISIBLE_PATTERN.sub("", text)
        if not unicodedata.is_normalized("NFKC", text):
            # Normalize only within words, or a symbol such as ™ would join the preceding word.
            text = _get_patterns().letters.sub(lambda m: unicodedata.normalize("NFKC", m[0]), text)
    return text.lower().replace("i\u0307", "i")  # The lowercase form of Turkish İ.


def _make_ngrams(tokens: Sequence[str], min_n: int, max_n: int, separator: str = "") -> list[str]:
    lengths = range(min_n, min(max_n, len(tokens)) + 1)
    ngrams = (gram for n in lengths for gram in zip(*(tokens[i:] for i in range(n)), strict=False))
    return list(map(separator.join, ngrams))


class _Patterns:
    r"""Patterns that, unlike \w, match combining marks such as Hindi vowel signs."""

    def __init__(self) -> None:
        code_points = (*range(0x300, 0x3400), *range(0xA000, 0xAC00), *range(0xFB00, 0x1F000))
        marks = "".join(c for c in map(chr, code_points) if unicodedata.category(c)[0] == "M")
        # re scans non-BMP character classes linearly, so a lookahead guards that branch.
        bmp_marks, astral_marks = (re.sub(p, "", marks) for p in ("[^\0-\uffff]", "[\0-\uffff]"))
        mark = f"(?:[{bmp_marks}]|(?=[^\0-\uffff])[{astral_marks}])"
        self.letters = re.compile(rf"\w(?:\w|{mark})*")
        self.word = re.compile(rf"\w(?:\w|{mark})+")  # Two or more letters.
        self.character = re.compile(rf"\w{mark}*")  # A character with its combining marks.
        self.unspaced_run = re.compile(f"(?:[{_UNSPACED_SCRIPTS}]{mark}*)+")


_get_patterns = cache(_Patterns)
