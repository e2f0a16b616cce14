"""t-SNE and UMAP, in independent stages: neighbor graph, gradients and optimization."""
