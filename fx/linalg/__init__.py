"""Moments, eigensolvers and matrix products."""
