"""Linear memory for blocks that cannot be fused.

`concat.py` is `concat_bn_relu`, which the layer-wise route calls with a `storage.py` buffer.
`recorder.py` saves recipes in place of wide tensors, and `replay.py` runs modules again.
"""
