"""The primitives of the fused operators, and the backends that implement them."""
