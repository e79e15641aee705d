"""`convert`, which makes another library's dense network memory-efficient in place."""
