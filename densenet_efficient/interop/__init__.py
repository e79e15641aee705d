"""Other libraries' DenseNets and weight files."""
