# Checked with actionlint. It has not been run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        # The second is Apple silicon.
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.12"
      - name: Lint, types and tests
        run: .ci/run
      - name: Doctor
        # Its report says the most when the tests have failed.
        if: ${{ !cancelled() }}
        shell: bash
        run: uv run --locked mlx-console doctor | tee -a "$GITHUB_STEP_SUMMARY"
