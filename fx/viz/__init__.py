"""Plots, the interactive map, the TensorBoard projector and reports."""
