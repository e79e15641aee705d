"""DenseNet, its blocks, and the routes that run them."""
