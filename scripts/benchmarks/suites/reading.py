"""`fx.read` against pandas, which is given each file's format options."""

from functools import partial

import numpy as np
import pandas as pd
from common import make_speed_row, measure_min_time
from inputs import make_frame, make_matrix, make_mixed_table

import fx

PACKAGES = ["pandas", "pyarrow", "python-calamine"]
TARGETS = {
    "CSV, 100,000×35": "1.5x",
    "CSV with decimal commas, 100,000×35": "1x",
    "Parquet, 100,000×35": "1x",
}


def write_currency_csv(frame, path):
    columns = {
        name: frame[name].mul(1e4).map("${:,.2f}".format, "ignore") for name in frame.columns[:10]
    }
    frame.assign(**columns).to_csv(path, index=False)


def read_currency_csv(path):
    frame = pd.read_csv(path)
    for name in frame.columns[:10]:
        frame[name] = frame[name].str.replace("[$,]", "", regex=True).astype(float)
    return frame


def run_suite(config):
    frame, wide_frame = (
        make_mixed_table(100_000, 30)[0],
        make_frame(make_matrix(300, 20_000).round(4)),
    )
    write_csv, comma_options = (
        partial(pd.DataFrame.to_csv, index=False),
        {"sep": ";", "decimal": ","},
    )
    excel_functions = (
        partial(pd.DataFrame.to_excel, index=False),
        partial(pd.read_excel, engine="calamine"),
    )
    for name, suffix, table, writer, reader in (
        ("CSV", "csv", frame[:200], write_csv, pd.read_csv),
        ("CSV", "csv", frame, write_csv, pd.read_csv),
        (
            "CSV with decimal commas",
            "csv",
            frame,
            partial(write_csv, **comma_options),
            partial(pd.read_csv, **comma_options),
        ),
        ("CSV with ten columns of money", "csv", frame, write_currency_csv, read_currency_csv),
        ("CSV", "csv", wide_frame, write_csv, pd.read_csv),
        ("Parquet", "parquet", frame, pd.DataFrame.to_parquet, pd.read_parquet),
        ("A workbook", "xlsx", frame[:10_000], *excel_functions),
    ):
        path = config.temp_directory / f"table.{suffix}"
        writer(table, path)
        fx_seconds = measure_min_time(lambda path=path: fx.read(path).collect(), budget=1)
        workload = "{}, {:,}×{:,}".format(name, *table.shape)
        peer_seconds = measure_min_time(partial(reader, path), budget=1)
        actual, expected = fx.read(path).collect().values, reader(path)
        np.testing.assert_allclose(actual.select_dtypes("number"), expected.select_dtypes("number"))
        target = TARGETS.get(workload, "")
        yield make_speed_row(workload, fx_seconds, "pandas", peer_seconds, target)
