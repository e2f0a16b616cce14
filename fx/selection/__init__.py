"""Feature selection: estimators that keep, drop or merge input columns."""
