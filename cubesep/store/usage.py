"""What each run cost: a small JSON document per run that computed something."""

from __future__ import annotations

import uuid
from datetime import datetime

from pydantic import BaseModel, ValidationError

from cubesep.errors import DamagedProduct
from cubesep.store.objects import Objects

_FOLDER = "usage"


class StageUsage(BaseModel):
    stage: str
    products: list[str]
    blocks: int
    workers: int
    wall_seconds: float
    task_seconds: float = 0  # the part of that which the average worker thread spent in tasks
    worker_cpu_seconds: float  # of all the workers' processes together
    client_cpu_seconds: float
    peak_worker_bytes: int  # the resident memory of the largest worker
    written_bytes: int


class Usage(BaseModel):
    run: str
    scope: str  # the options that limited the run, such as "--share 2/8"
    started: datetime
    wall_seconds: float  # with planning, and starting the cluster
    peak_client_bytes: int
    software: dict[str, str]
    stages: list[StageUsage]


def keep_usage(objects: Objects, usage: Usage) -> None:
    key = f"{_FOLDER}/{usage.started:%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}.json"
    objects.create(key, usage.model_dump_json(indent=1).encode())


def stored_usage(objects: Objects) -> list[Usage]:
    """Oldest first."""
    keys, found = objects.keys(_FOLDER), []
    for key, content in zip(keys, objects.get_all(keys), strict=True):
        try:
            found.append(Usage.model_validate_json(content))
        except ValidationError:
            raise DamagedProduct(f"{objects.url(key)} is damaged: delete it; no product depends on it") from None
    return sorted(found, key=lambda usage: usage.started)
