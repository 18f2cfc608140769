#!/usr/bin/env bash
# One job of an array under Slurm or AWS Batch: array-job.sh sky|share|finish RECIPE JOBS [WORKERS]
set -euo pipefail
step=$1 recipe=$2 jobs=$3 workers=${4:-$SLURM_CPUS_PER_TASK}

case $step in
    sky) set -- --sky-only ;;
    share) set -- --share "${SLURM_ARRAY_TASK_ID:-$AWS_BATCH_JOB_ARRAY_INDEX}/$jobs" ;;
    finish) set -- ;;
    *) echo "unknown step '$step': give sky, share or finish" >&2; exit 2 ;;
esac
exec cubesep run --workers "$workers" "$@" -- "$recipe"
