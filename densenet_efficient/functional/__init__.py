"""The two autograd Functions that share storage and recompute their forward in backward.

`concat.py` has `concat_bn_relu`, which is one concatenation, batch norm and ReLU. `block.py`
applies the same idea to a whole dense block, through the passes of `passes.py`.
"""
