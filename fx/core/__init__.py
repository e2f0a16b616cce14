"""Estimator base classes, batch sources, schemas, fitted state and serialization."""
