name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: ubuntu-latest
            tests: tests
          # The tests of several processes, and some of the commands', use Linux's signals and interface names.
          - os: macos-latest
            tests: tests/engine tests/nn tests/checkpoint tests/data tests/test_check.py tests/test_systems.py
          - os: windows-latest
            tests: tests/engine tests/nn tests/checkpoint tests/test_check.py tests/test_systems.py
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - name: Install torch without CUDA
        if: runner.os == 'Linux'
        run: pip install -c constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - name: Install
        run: |
          pip install -c constraints.txt -e '.[dev]'
          pip install --no-deps -r .ci/peers.txt
      - name: Lint
        if: runner.os == 'Linux'
        run: ruff check . && ruff format --check . && mypy && lint-imports
      - name: Check this machine
        run: fewfire check
      - name: Train, alone and on two processes, and export
        run: |
          fewfire train digits --epochs 2 --out runs/alone
          fewfire train digits --epochs 2 --out runs/together --workers 2
          fewfire export runs/alone --format c --out runs/c
      - name: Test
        if: ${{ !cancelled() }}
        run: pytest -q -n 2 ${{ matrix.tests }}
