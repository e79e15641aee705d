"""`load_weights`, which reads the weight files of this package and of other DenseNets."""
