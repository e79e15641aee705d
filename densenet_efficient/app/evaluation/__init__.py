"""Using a trained run: evaluating, predicting and exporting."""
