"""Detection of duplicates, outliers and label errors."""
