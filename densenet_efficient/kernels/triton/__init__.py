"""The GPU backend. Triton is imported by the first launch, not with the package."""
