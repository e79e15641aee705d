"""The plain DenseNet."""
