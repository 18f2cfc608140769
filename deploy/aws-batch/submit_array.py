"""Submit a recipe to AWS Batch: the sky and its fits, an array over the realizations, and the statistics."""

from __future__ import annotations

from typing import Any

import botocore.session
import click


@click.command(help=__doc__)
@click.argument("recipe", metavar="s3://BUCKET/RECIPE.yaml")
@click.argument("jobs", type=click.IntRange(2, 10_000))
@click.option("--queue", required=True)
@click.option("--definition", default="cubesep", show_default=True, help="As registered from job-definition.json.")
def main(recipe: str, jobs: int, queue: str, definition: str) -> None:
    if not recipe.startswith("s3://"):
        raise click.ClickException(f"the jobs cannot read {recipe}: copy it to S3, and give its s3:// URL")
    batch, earlier = botocore.session.Session().create_client("batch"), []
    steps: dict[str, Any] = {"sky": {}, "share": {"arrayProperties": {"size": jobs}}, "finish": {}}
    for step, options in steps.items():
        job = batch.submit_job(
            jobName=f"cubesep-{step}",
            jobQueue=queue,
            jobDefinition=definition,
            parameters={"step": step, "recipe": recipe, "jobs": str(jobs)},
            dependsOn=earlier,
            **options,
        )
        earlier = [{"jobId": job["jobId"]}]
        click.echo(f"{step}: job {job['jobId']}")


if __name__ == "__main__":
    main()
