# Compares each checkpoint whose DVC pointer has changed with its earlier version.
# Set the repository variable BRANCHWISE_SOURCE to what pip should install, such as
# "branchwise[s3] @ git+https://HOST/branchwise@TAG", and the secrets of your DVC remote.
name: Gate

on:
  pull_request:
    paths: ["dvc.lock", "**/*.dvc"]
  push:
    branches: [main]
    paths: ["dvc.lock", "**/*.dvc"]

permissions:
  contents: read

defaults:
  run:
    shell: bash  # with pipefail

jobs:
  compare:
    if: ${{ !github.event.created }}  # a first push has nothing to compare with
    runs-on: ubuntu-latest  # a large model needs a runner with a GPU
    env:
      BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
      SOURCE: ${{ vars.BRANCHWISE_SOURCE }}
      AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
      AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          pip install uv  # which picks the build of torch that suits the runner
          uv pip install --system --torch-backend auto \
            "${SOURCE:?set the repository variable BRANCHWISE_SOURCE}"
      - name: Fetch the models and the problems
        run: |
          branchwise init .
          dvc pull --allow-missing
      - name: Compare
        run: branchwise compare --since "$BASE" | tee -a "$GITHUB_STEP_SUMMARY"
