"""The primitives that every route is written over, and the backends that implement them."""
