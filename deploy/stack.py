"""SeaweedFS, a Dask scheduler, workers and JupyterLab on loopback, without Docker."""

from __future__ import annotations

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import botocore.session
import click

LOOPBACK, BUCKET = "127.0.0.1", "cubesep"
_HERE = Path(__file__).resolve().parent
_SERVICES = ("s3", "scheduler", "dashboard", "jupyter", "master", "volume", "filer")
_GRPC_OFFSET = 10000  # SeaweedFS also takes each of its ports plus this
_START_SECONDS, _STOP_SECONDS = 120, 5


def busy_ports(first: int) -> list[int]:
    """Those that a stack would take, but cannot."""
    busy = []
    for port in (first + index + offset for index in range(len(_SERVICES)) for offset in (0, _GRPC_OFFSET)):
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError:
            busy.append(port)
    return busy


class Stack:
    """Its secrets, objects and logs are in `folder`, and outlast it. Its processes end with it."""

    def __init__(self, folder: Path, first_port: int) -> None:
        if busy := busy_ports(first_port):
            raise click.ClickException(f"port {busy[0]} is in use: stop what has it, or give another --port")
        self.folder, self.processes = folder.resolve(), dict[str, subprocess.Popen[bytes]]()
        self.ports = {name: first_port + index for index, name in enumerate(_SERVICES)}
        subprocess.run(["bash", _HERE / "credentials.sh", self.folder], check=True)
        for name in ("logs", "s3"):
            (self.folder / name).mkdir(exist_ok=True)
        tls = (_HERE / "tls.yaml").read_text().replace("/run/tls", str(self.folder / "tls"))
        (self.folder / "tls.yaml").write_text(tls)
        self.dask_settings = {
            "DASK_CONFIG": str(self.folder / "tls.yaml"),
            "DASK_SCHEDULER_ADDRESS": f"tls://{LOOPBACK}:{self.ports['scheduler']}",
        }
        self.s3_settings = self._secrets("s3.env") | {
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{self.ports['s3']}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for name in reversed(list(self.processes)):
            self.stop(name)

    def _secrets(self, name: str) -> dict[str, str]:
        return dict(line.split("=", 1) for line in (self.folder / name).read_text().split())

    def _start(self, name: str, command: list[str], settings: dict[str, str], folder: Path | None = None) -> None:
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
        with (self.folder / f"logs/{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                command, env=inherited | settings, cwd=folder, stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + _START_SECONDS
        while name in self.ports and not _is_listening(self.ports[name]):
            if self.processes[name].poll() is not None or time.monotonic() > deadline:
                raise click.ClickException(f"{name} did not start: see {self.folder}/logs/{name}.log")
            time.sleep(0.1)

    def stop(self, name: str, how: signal.Signals = signal.SIGTERM) -> None:
        process = self.processes.pop(name)
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, how)
            process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def start_s3(self) -> None:
        """SeaweedFS takes its one identity from the AWS variables."""
        ports = " ".join(f"-{name}.port={self.ports[name]}" for name in ("s3", "master", "volume", "filer"))
        options = (
            f"-dir=. -ip={LOOPBACK} -ip.bind={LOOPBACK} -s3 {ports} -s3.port.iceberg=0 -master.telemetry=false "
            "-master.volumeSizeLimitMB=30000 -volume.max=1000 -volume.preStopSeconds=0 "
            "-filer.localSocket=filer.sock -s3.localSocket=s3.sock"
        )
        self._start("s3", ["weed", "server", *options.split()], self.s3_settings, self.folder / "s3")
        key, secret, endpoint, region = (
            self.s3_settings[f"AWS_{name}"]
            for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL", "DEFAULT_REGION")
        )
        s3 = botocore.session.Session().create_client(
            "s3", region, endpoint_url=endpoint, aws_access_key_id=key, aws_secret_access_key=secret
        )
        with suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket=BUCKET)

    def start_scheduler(self) -> None:
        options = f"--port {self.ports['scheduler']} --dashboard-address {LOOPBACK}:{self.ports['dashboard']}"
        self._start(
            "scheduler", _python(f"dask scheduler --protocol tls --host {LOOPBACK} {options}"), self.dask_settings
        )

    def start_workers(self, name: str, count: int) -> None:
        options = f"--nworkers {count} --nthreads 1 --host {LOOPBACK} --no-dashboard --dashboard-address {LOOPBACK}:0"
        self._start(name, _python(f"dask worker {options}"), self.dask_settings | self.s3_settings)

    def start_jupyter(self) -> None:
        options = f"--no-browser --ip {LOOPBACK} --port {self.ports['jupyter']} --port-retries 0"
        options += " --allow-root" * (os.geteuid() == 0)
        settings = self.dask_settings | self.s3_settings | self._secrets("jupyter.env")
        settings["CUBESEP_STORE"] = f"s3://{BUCKET}"
        self._start("jupyter", _python(f"jupyterlab {options}"), settings)


def _python(module_and_options: str) -> list[str]:
    return [sys.executable, "-m", *module_and_options.split()]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@click.command(help=__doc__)
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default=_HERE / ".stack", show_default=True)
@click.option("--port", type=click.IntRange(1024, 22000), default=18700, show_default=True, help="The first of seven.")
@click.option("--workers", type=click.IntRange(1), default=os.cpu_count(), help="One per core by default.")
def main(folder: Path, port: int, workers: int) -> None:
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Stack(folder, port) as stack:
        stack.start_s3()
        stack.start_scheduler()
        stack.start_workers("workers", workers)
        stack.start_jupyter()
        settings = stack.dask_settings | stack.s3_settings
        lines = [
            "unset AWS_PROFILE AWS_SESSION_TOKEN",
            f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"',
        ]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in settings.items()]
        (stack.folder / "env.sh").write_text("\n".join([*lines, ""]))
        click.echo(
            f"JupyterLab: http://{LOOPBACK}:{stack.ports['jupyter']} (its token is in {stack.folder}/jupyter.env)\n"
            f"Dashboard:  http://{LOOPBACK}:{stack.ports['dashboard']}\n"
            f"In another shell:\n  source {shlex.quote(str(stack.folder / 'env.sh'))}\n"
            f'  cubesep run RECIPE --store s3://{BUCKET}/NAME --scheduler "$DASK_SCHEDULER_ADDRESS"\n'
            "The stack is up. Ctrl-C stops it."
        )
        while not (ended := [name for name, process in stack.processes.items() if process.poll() is not None]):
            time.sleep(1)
        raise click.ClickException(f"{ended[0]} ended: see {stack.folder}/logs/{ended[0]}.log")


if __name__ == "__main__":
    main()
