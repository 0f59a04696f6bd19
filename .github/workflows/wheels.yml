# Builds the sdist and the wheels, and keeps them as artifacts. It publishes nothing.
# cibuildwheel's settings are in pyproject.toml.
name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    steps:
      - uses: actions/checkout@v5
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
      - if: runner.os == 'Linux'
        run: make build/nvcc12/bin/nvcc
        shell: bash -el {0}
      - uses: pypa/cibuildwheel@v4.4.0
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
