#!/usr/bin/env bash
# Run deploy/slurm under a real single-node Slurm, with SeaweedFS, and compare the results with a plain local run.
# Needs root; Debian's slurmctld, slurmd, slurm-client, munge and iproute2; and weed, cubesep and dask-jobqueue on PATH.
# Everything lives in network and process namespaces of its own, and ends with them.
set -euo pipefail
if [[ ${1:-} != --inside ]]; then
    exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0" --inside
fi
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm's address look-ups fail on a machine with 127.0.0.1 alone

mungekey --create --keyfile munge.key
munged --force --key-file "$PWD/munge.key" --socket "$PWD/munge.sock" \
    --pid-file "$PWD/munge.pid" --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
export SLURM_CONF=$PWD/slurm.conf
mkdir state spool
cat >slurm.conf <<END
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge.sock
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES
END
slurmctld
slurmd
sinfo --version

cat >job.yaml <<END
instrument: planck2015
use: [030, 100, 143, 353]
simulate: {nside: 16, beam_scale: 32, realizations: 64}
methods: [nilc]
analyses: [one_point]
END

PYTHONPATH=$checkout python - "$checkout/deploy/slurm" <<'END'
import os, subprocess, sys, time
from pathlib import Path

import s3fs

from deploy.stack import Stack
from tests.processes import assert_same_numbers


def run(*line):
    return subprocess.check_output(line, text=True, timeout=600)


with Stack(Path("stack"), 18700) as stack:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(stack.s3_settings)
    stack.start_s3()
    run("cubesep", "run", "job.yaml", "--store", "local", "--workers", "1")
    for name in ("array", "jobqueue"):
        Path(f"{name}.yaml").write_text(f"name: job\nstore: s3://cubesep/{name}\n" + Path("job.yaml").read_text())

    print(run("bash", f"{sys.argv[1]}/submit-array.sh", "array.yaml", "4"))
    deadline = time.monotonic() + 900
    while run("squeue", "--noheader") and time.monotonic() < deadline:
        time.sleep(1)
    for log in sorted(Path().glob("slurm-*.out")):
        print(f"{log}:\n{log.read_text()}")
    print(run("cubesep", "usage", "s3://cubesep/array"))
    assert_same_numbers("s3://cubesep/array", "local")

    options = "--host 127.0.0.1 --interface lo --jobs 2 --cores 1 --memory 2GiB --walltime 00:15:00"
    run("python", f"{sys.argv[1]}/run_on_jobqueue.py", "jobqueue.yaml", *options.split())
    assert_same_numbers("s3://cubesep/jobqueue", "local")

    s3, logs = s3fs.S3FileSystem(), [*Path().glob("slurm*.out"), *Path().glob("*.log"), *Path().glob("stack/logs/*")]
    contents = [*s3.cat(s3.find("cubesep")).values(), *(log.read_bytes() for log in logs)]
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in content for content in contents)
    assert any(b"tls://" in log.read_bytes() for log in logs)
    print(f"Both stores equal the local run to the last bit. None of {len(contents)} objects and logs holds the key.")
END
