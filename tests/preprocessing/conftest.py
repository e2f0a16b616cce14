import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def tickets():
    """A table with every kind of column. `urgent` depends on the text and on the customer."""
    rng, row_count = np.random.default_rng(0), 300
    words = rng.choice([f"word{i}" for i in range(40)], (row_count, 5))
    topics = rng.choice(["outage", "invoice"], row_count)
    customers = rng.integers(60, size=row_count)
    seconds = rng.integers(1_600_000_000, 1_700_000_000, row_count)
    columns = {
        "id": np.arange(row_count),
        "opened": pd.to_datetime(seconds, unit="s").strftime("%d/%m/%Y %H:%M"),
        "body": [" ".join([topic, *row]) for topic, row in zip(topics, words, strict=True)],
        "customer": [f"Shop{i}" for i in customers],
        "channel": rng.choice(["Mail", "Phone"], row_count),
        "cost": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count)),
        "urgent": ((topics == "outage") & (customers % 3 > 0)).astype(int),
    }
    return pd.DataFrame(columns)
