name: Set up
description: Installs a Python and ccache, and restores the job's compiler cache

inputs:
  python-version:
    description: The Python that the job's stage of .ci/run uses
    required: true

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
    - run: sudo apt-get update && sudo apt-get install -y ccache
      shell: bash
    - uses: actions/cache@v6
      with:
        path: ~/.cache/ccache
        key: ccache-${{ github.job }}-${{ github.sha }}
        restore-keys: ccache-${{ github.job }}-
