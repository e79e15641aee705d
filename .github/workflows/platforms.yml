# The platforms that .ci/run can only compile for or emulate. This workflow has not run yet.
name: platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install -v -e . pytest hypothesis
      - name: The kernels were built, so their tests are not skipped
        run: python -c "import densenet_efficient as d; d.use_backend('native')"
      - run: densenet-efficient check --device cpu
      - run: python -m pytest -q tests/models/test_parity.py tests/models/test_precision.py
      - name: Check Apple's GPU, if this runner can use it
        if: runner.os == 'macOS'
        run: |
          if python -c "import torch; torch.ones(1, device='mps').item()"; then
            densenet-efficient check --device mps
          else
            echo "::warning::This runner cannot use MPS, so it was not checked."
          fi
