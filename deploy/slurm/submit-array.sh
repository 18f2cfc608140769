#!/usr/bin/env bash
# Submit a recipe as the sky and its fits, then an array over the realizations, then the statistics.
#   submit-array.sh RECIPE JOBS [sbatch options, such as --cpus-per-task=16 --mem=64G --time=4:00:00]
# The jobs inherit this shell's environment, with its cubesep. Submitting again resumes.
set -euo pipefail
if [[ $# -lt 2 || ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 RECIPE JOBS [sbatch options]" >&2
    exit 2
fi
recipe=$1 jobs=$2
options=(--parsable --nodes=1 --ntasks=1 --cpus-per-task=1 --kill-on-invalid-dep=yes --open-mode=append "${@:3}")

submit() {
    sbatch --job-name="cubesep-$1" "${options[@]}" "${@:2}" "$(dirname "$0")/../array-job.sh" "$1" "$recipe" "$jobs" |
        cut -d ';' -f 1
}

sky=$(submit sky)
shares=$(submit share --dependency="afterok:$sky" --array="0-$((jobs - 1))")
finish=$(submit finish --dependency="afterok:$shares")
echo "sky: job $sky; shares: array $shares; statistics: job $finish"
