"""What torch itself would do, and whether a fast path can do exactly the same."""
