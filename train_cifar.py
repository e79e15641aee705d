"""Train a DenseNet: the same as `densenet-efficient train`. See --help and docs/training.md."""

import sys

from densenet_efficient.app.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
