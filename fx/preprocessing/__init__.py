"""Imputation and categorical encoding of tables."""
