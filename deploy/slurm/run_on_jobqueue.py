"""Run a recipe on Dask workers that are Slurm jobs. Start it where it may run for long, such as in a job of its own."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click
from dask.distributed import Client
from dask_jobqueue import SLURMCluster

import cubesep


@click.command(help=__doc__)
@click.argument("recipe")
@click.option("--host", required=True, help="This machine's address on the network that the compute nodes share.")
@click.option("--interface", help="The compute nodes' interface on that network, such as ib0.")
@click.option("--jobs", default=4, show_default=True, help="Slurm jobs at once. One that ends is replaced.")
@click.option("--cores", default=8, show_default=True, help="Of each job; a worker runs on each.")
@click.option("--memory", default="64GiB", show_default=True, help="Of each job.")
@click.option("--walltime", default="04:00:00", show_default=True, help="Of each job.")
@click.option("--queue", help="Slurm's partition.")
@click.option("--account")
def main(recipe: str, host: str, interface: str | None, jobs: int, cores: int, **job: str | None) -> None:
    worker_options = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with (
        # A key made for this cluster alone, which the workers read from a private folder on the shared disk.
        tempfile.TemporaryDirectory(prefix=".cubesep-tls-", dir=Path.cwd()) as private,
        SLURMCluster(
            cores=cores,
            processes=cores,
            security=True,
            shared_temp_directory=private,
            scheduler_options={"host": host, "dashboard_address": "127.0.0.1:0"},
            worker_extra_args=worker_options + (["--interface", interface] if interface else []),
            job_script_prologue=["export DUCC0_NUM_THREADS=1"],
            job_name="cubesep-workers",
            **job,
        ) as cluster,
        Client(cluster),
    ):
        cluster.adapt(minimum_jobs=jobs, maximum_jobs=jobs)
        try:
            cubesep.run(recipe)
        except cubesep.CubesepError as error:
            raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
