import numpy as np
import pandas as pd
import pytest
from scipy.sparse.linalg import svds
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import fx
from fx.core.state import pack_state

TEXTS = [
    "Cats chase mice; cats purr.",
    "The cat's whiskers—twitch, ÇA VA? Straße",
    "",
    "stocks fall\tas markets\N{NO-BREAK SPACE}tumble 2024",
    "Markets rally, stocks rise: the stocks_index up 10%",
    "mice and cats and the markets",
]


@pytest.mark.parametrize(
    "options",
    [
        *({}, {"min_df": 2}, {"max_df": 0.4}, {"stop_words": "english"}, {"max_features": 3}),
        {"ngram_range": (1, 2)},
        {"ngram_range": (2, 3), "stop_words": ["the", "cats"], "analyzer": "word"},
        {"ngram_range": (1, 3), "analyzer": "char"},
    ],
)
def test_terms_and_weights_match_sklearn_tfidf(options):
    lsa, vectorizer = fx.LSA(2, **options).fit(TEXTS), TfidfVectorizer(**options).fit(TEXTS)
    new_texts = ["unknown aardvark zzz", "CATS, markets and unknown", ""]
    assert lsa.terms_ == vectorizer.get_feature_names_out().tolist()
    np.testing.assert_allclose(
        lsa.term_matrix(new_texts).toarray(), vectorizer.transform(new_texts).toarray()
    )
    singular_values = np.linalg.svd(vectorizer.transform(TEXTS).toarray(), compute_uv=False)
    np.testing.assert_allclose(lsa.singular_values_, singular_values[:2])


def test_loaded_model_accepts_all_text_containers(working_directory):
    lsa = fx.LSA(2, weighting="count").fit(pd.DataFrame({"body": TEXTS}))
    lsa.save("model")
    nullable_texts = pd.Series([text or None for text in TEXTS])
    for texts in (
        TEXTS,
        nullable_texts,
        pd.DataFrame({"id": 1, "body": TEXTS}),
        lsa.term_matrix(TEXTS),
    ):
        np.testing.assert_allclose(fx.load("model").transform(texts), lsa.transform(TEXTS))
    assert set(lsa.top_terms(4).loc["lsa0"]) >= {"markets", "the"}


def test_sms_features_match_svds_and_classify_spam(data_directory):
    lines = (data_directory / "text/sms_spam.tsv").read_text("utf-8").rstrip("\n").split("\n")
    labels, texts = zip(*(line.split("\t", 1) for line in lines), strict=True)
    texts = [text.encode("latin-1", "replace").decode("latin-1") for text in texts]
    lsa, term_counts = fx.LSA(weighting="count").fit(texts), CountVectorizer().fit_transform(texts)
    singular_values = svds(term_counts.astype(float), 100, return_singular_vectors=False, rng=0)
    np.testing.assert_allclose(
        lsa.singular_values_**2, np.sort(singular_values)[::-1] ** 2, rtol=1e-6
    )
    spam_mask, model = np.array(labels) == "spam", LogisticRegression(max_iter=500)
    lsa_score, baseline_score = (
        cross_val_score(model, x, spam_mask, scoring="f1").mean()
        for x in (lsa.transform(texts), term_counts)
    )
    assert len(lsa.terms_) == term_counts.shape[1]
    assert lsa_score > baseline_score - 0.02


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("सभी मनुष्यों को", "सभी मनुष्यों को"),
        ("தமிழ் மொழி", "தமிழ் மொழி"),
        ("กินข้าว", "กิ น ข้ า ว กิน นข้ ข้า าว"),
        ("好吃，iPhone很快", "好 吃 好吃 iphone 很 快 很快"),
        ("ｶﾞｽ ＡＢＣ", "ガ ス ガス abc"),
        ("cafe\u0301 ﬁne Windows™ co\xadop İzmir", "café fine windows coop izmir"),
        ("안녕 하세요", "안녕 하세요"),
    ],
)
def test_tokenizer_handles_non_latin_scripts(text, terms):
    assert fx.LSA(1).fit([text, ""]).terms_ == sorted(terms.split())


def test_terms_and_stop_words_are_unicode_normalized(working_directory):
    lsa = fx.LSA(1, stop_words={"ÉTÉ", "我们的"}).fit(["un été au café", "我们的茶 café"])
    assert lsa.terms_ == ["au", "café", "un", "茶"]
    lsa.save("model")
    nfc_features, nfd_features = fx.load("model").transform(["café", "cafe\u0301"])
    assert nfc_features == nfd_features != 0
    assert fx.LSA(1, analyzer="word").fit(["好吃，很快", ""]).terms_ == ["好吃", "很快"]


def test_legacy_model_keeps_legacy_tokenization():
    lsa = fx.LSA(1).fit(["aa bb", "aa"])
    state = {key: value for key, value in lsa._state.items() if key != "analysis"}
    state["terms"] = ["सभ", "好吃极了"]  # output of the legacy tokenizer
    lsa.load_state_dict(lsa.state_dict() | {"_extra_state": pack_state(state)})
    assert (lsa.term_matrix(["सभी", "好吃极了"]).toarray() == np.eye(2)).all()


def test_chinese_review_accuracy_matches_char_ngram_baseline(data_directory):
    table = pd.read_csv(data_directory / "text/chinese_reviews.csv")
    texts = table.drop(columns="label").iloc[:, 0]
    ngram_matrix = TfidfVectorizer(analyzer="char", ngram_range=(1, 2)).fit_transform(texts)
    lsa_score, baseline_score = (
        cross_val_score(LogisticRegression(), x, table["label"]).mean()
        for x in (
            fx.LSA().fit_transform(texts),
            TruncatedSVD(100, random_state=0).fit_transform(ngram_matrix),
        )
    )
    assert lsa_score > baseline_score - 0.02


def test_lone_surrogate_is_ignored():
    texts = ["good day \ud83d", "bad day"]
    expected = fx.LSA(1).fit_transform(["good day", "bad day"])
    np.testing.assert_allclose(fx.LSA(1).fit_transform(texts), expected)
