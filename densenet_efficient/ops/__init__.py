"""The old names of what users' pickled models may hold."""
