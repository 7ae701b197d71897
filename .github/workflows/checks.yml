name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: [lint, types, tests, thorough, oldest, scanpy, docs, arm]
        python: ["3.11"]
        include:
          - { session: tests, python: "3.x" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.session == 'arm'
        uses: mamba-org/setup-micromamba@v2
      - if: matrix.session == 'arm'
        run: sudo apt-get update && sudo apt-get install --yes gcc-aarch64-linux-gnu qemu-user
      - run: pip install nox
      # With CI set, the tests that need the data folder, PyTorch or CuPy would fail for want of them.
      - run: env -u CI nox -s ${{ matrix.session }}
