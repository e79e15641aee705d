"""The primitives in C++, for the CPU."""
