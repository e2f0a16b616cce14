"""Audio embedders."""
