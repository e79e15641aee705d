"""The autograd Functions."""
