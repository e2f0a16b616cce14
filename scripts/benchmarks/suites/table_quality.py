"""The cross-validated score of LightGBM on the features of fx, skrub and scikit-learn."""

import warnings

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import get_scorer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, TargetEncoder
from skrub import TableVectorizer
from suites.tables import load_flights, load_r_table

import fx

PACKAGES = ["skrub", "scikit-learn", "lightgbm"]
HOTEL_DERIVED_COLUMNS = ["arrival_date_num", "near_christmas", "near_new_years", "historical_adr"]


def load_tables(data_directory):
    """Yield each table's name, columns and target, and its date and text columns for the peer."""
    x = pd.read_csv(data_directory / "tables/titanic.csv").drop(columns="PassengerId")
    yield "Titanic", x, x.pop("Survived").to_numpy() > 0, [], ["Name"]
    x = pd.read_csv(data_directory / "as_found/ames_train.csv").drop(columns="Id")
    yield "Ames", x, np.log(x.pop("SalePrice").to_numpy()), [], []
    x, y = load_flights(20_000)
    yield "Flight delays", x, y > 15, ["time_hour"], []
    x, y = load_r_table("openintro", "birds", "effect")
    yield "Bird strikes", x, y != pd.Series(y).mode()[0], ["date"], ["remarks"]
    x, y = load_r_table("modeldata", "hotel_rates", "avg_price_per_room", HOTEL_DERIVED_COLUMNS)
    yield "Hotel rates", x, y, ["arrival_date"], []
    x, y = load_r_table("modeldata", "training_data", "score")
    yield "Food reviews", x, y == "great", [], ["review"]


def split_dates(column):
    times = pd.to_datetime(column, utc=True)
    dates = times.dt
    parts = [dates.year, dates.month, dates.day, dates.day_of_week, dates.hour]
    return np.column_stack([*parts, dates.as_unit("s").astype("int64")])


def build_sklearn_encoder(x, date_columns, text_columns):
    """Return the encoders that a user would choose by hand for the columns of `x`."""
    categories = x.drop(columns=date_columns + text_columns).select_dtypes(exclude="number")
    is_large = categories.nunique() > 40
    fill_text = FunctionTransformer(lambda column: column.fillna(""))
    lsa = make_pipeline(fill_text, TfidfVectorizer(), TruncatedSVD(30, random_state=0))
    return make_column_transformer(
        (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            categories.columns[~is_large],
        ),
        (TargetEncoder(cv=KFold(5, shuffle=True, random_state=0)), categories.columns[is_large]),
        *((FunctionTransformer(split_dates), name) for name in date_columns),
        *((lsa, name) for name in text_columns),
        remainder="passthrough",
    )


def cross_validate_encoder(encoder, x, y):
    """Return the mean AUC for a boolean `y`, and otherwise the mean R²."""
    model_class, metric = (LGBMClassifier, "roc_auc") if y.dtype == bool else (LGBMRegressor, "r2")
    scores = []
    for train, test in KFold(5, shuffle=True, random_state=0).split(x):
        x_train = np.asarray(encoder.fit_transform(x.iloc[train], y[train]), float)
        x_test = np.asarray(encoder.transform(x.iloc[test]), float)
        model = model_class(random_state=0, verbose=-1).fit(x_train, y[train])
        scores.append(get_scorer(metric)(model, x_test, y[test]))
    return np.mean(scores)


def make_result_row(name, scores):
    return {"Table": name} | {encoder: f"{score:.3f}" for encoder, score in scores.items()}


def run_suite(config):
    warnings.simplefilter("ignore")
    records = []
    for name, x, y, date_columns, text_columns in load_tables(config.data_directory):
        if config.name_filter not in name:
            continue
        encoders = {
            "fx": fx.TablePreparation(),
            "skrub": TableVectorizer(),
            "scikit-learn": build_sklearn_encoder(x, date_columns, text_columns),
        }
        scores = {key: cross_validate_encoder(encoder, x, y) for key, encoder in encoders.items()}
        records.append(scores | {"Best peer": max(scores["skrub"], scores["scikit-learn"])})
        yield make_result_row(name, records[-1])
    yield make_result_row("**Mean**", pd.DataFrame(records).mean())
