#!/usr/bin/env bash
# Ten minutes of tests and benchmarks on a GPU or TPU, most important first, after
# pip install ".[cuda,test]" or ".[tpu,test]". Each step saves its rows in FOLDER as it goes.
#
#   benchmarks/accelerator.sh FOLDER [STEP ...]
#
# Steps that are named share all the time. REHEARSE=1 runs small inputs on the CPU.
set -uo pipefail
cd "$(dirname "$0")/.."
folder=${1:?Name a folder for the results.}
shift
limit=${LIMIT:-585}
declare -A share=([on_chip]=80 [kernel]=60 [tap]=100 [matrix]=170 [tests]=175)
[ $# -gt 0 ] || set -- on_chip kernel tap matrix tests

platform=$(python -c "import jax; print(jax.default_backend())") || exit 2
if [ "$platform" = cpu ] && [ -z "${REHEARSE:-}" ]; then
    echo 'JAX finds no accelerator. Install ".[cuda]" or ".[tpu]", or set REHEARSE=1.' >&2
    exit 2
fi
workers=$([ "$platform" = tpu ] && echo 0 || echo auto)
mkdir -p "$folder"
shares=0 status=0
for step; do shares=$((shares + ${share[$step]:?is no step. Choose from ${!share[*]}.})); done

for step; do
    case $step in
        kernel) line=(pytest -v -n "$workers" tests/gpu/test_on_chip.py) ;;
        tests) line=(pytest -v -n "$workers" --ignore tests/gpu) ;;
        *) line=(benchmarks "$step" --json "$folder/$step.json" ${REHEARSE:+--quick}) ;;
    esac
    # What a step leaves of its time goes to those after it.
    allowed=$(((limit - SECONDS) * ${share[$step]} / shares))
    shares=$((shares - ${share[$step]}))
    timeout -k 3 $((allowed > 0 ? allowed : 1)) python -u -m "${line[@]}" > "$folder/$step.log" 2>&1
    case $? in
        0) echo "$step: done" ;;
        124 | 137) echo "$step: out of time after $allowed s. Name it to give it more." ;;
        *) echo "$step: FAILED" && status=1 ;;
    esac
    grep -E "FAILED|^$step \|" "$folder/$step.log" | head -50
    ! grep -q FAILED "$folder/$step.log" || status=1
done
exit $status
