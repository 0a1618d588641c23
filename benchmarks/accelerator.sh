#!/usr/bin/env bash
# Run the tests and the benchmarks on a GPU or TPU, after pip install ".[cuda,test]" or ".[tpu,test]".
# Arguments, such as --data, go to the benchmarks.
set -euo pipefail
cd "$(dirname "$0")/.."

platform=$(python -c "import jax; print(jax.default_backend())")
if [ "$platform" = cpu ]; then
    echo 'JAX finds no accelerator. Install ".[cuda]" or ".[tpu]".' >&2
    exit 2
fi
python -m pytest -rf -n "$([ "$platform" = gpu ] && echo 8 || echo 0)"
python -m benchmarks --write docs --json "benchmarks-$platform.json" --plot "docs/matrix-$platform.png" "$@"
