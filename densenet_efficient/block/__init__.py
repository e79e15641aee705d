"""The memory trick, for the CPU and accelerators alike: a whole dense block as one operator.

Read `passes.py` first. A call goes from `function.py` to a pass, which is `passes.py`'s,
`accelerator.py`'s or `stem.py`'s. `spec.py` describes the block to all of them, and `saving.py`
says which parameters are copied for backward.
"""
