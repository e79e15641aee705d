"""The commands: training, evaluation, prediction, export and benchmarks.

This application is built on the library, which imports nothing from it.
"""
