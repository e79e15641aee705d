"""Linear memory for blocks that cannot be fused.

`recorder.py` saves a recipe, which says how to recompute a tensor, in place of each wide tensor.
`replay.py` runs modules again in backward. The other files support these two.
"""
