"""How a block runs: `read` it into records, `choose` a route and a backend, and run that."""
