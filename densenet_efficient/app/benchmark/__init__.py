"""Measuring memory and time beside other DenseNets."""
