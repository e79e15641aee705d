"""Checks of whether a fast path computes exactly what torch would."""
