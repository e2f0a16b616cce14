"""Nearest neighbor search, used by t-SNE, UMAP, similarity search and duplicate detection."""
