"""Configs, the training loop, checkpoints and reports behind the command line."""
