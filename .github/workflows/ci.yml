# Each job runs one stage of .ci/run.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

env:
  CCACHE_MAXSIZE: 200M

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: .ci/run lint

  build:
    needs: lint
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          python-version: "3.11"
      - run: .ci/run build
      - uses: actions/upload-artifact@v7
        with:
          name: ci-wheel
          path: build/ci/wheel

  oldest:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v8
        with:
          name: ci-wheel
          path: build/ci/wheel
      - run: .ci/run oldest

  newest:
    needs: lint
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/setup
        with:
          python-version: "3.12"
      - run: .ci/run newest

  release:
    if: github.ref_type == 'tag'
    needs: [oldest, newest]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: .ci/run release
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist
