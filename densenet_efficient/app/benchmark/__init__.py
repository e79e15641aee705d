"""Comparing memory and time with other DenseNets."""
