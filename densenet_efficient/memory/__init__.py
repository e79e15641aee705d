"""How much memory a call takes, and the largest batch that fits."""
