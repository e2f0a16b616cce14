"""Linear projections: PCA, batched PCA, Fisher's discriminant and LSA."""
