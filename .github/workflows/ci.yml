name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        versions: [pinned, lowest]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the test of upgrades runs an earlier release
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run ${{ matrix.versions }}
