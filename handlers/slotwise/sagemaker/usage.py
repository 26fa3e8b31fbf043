"""Finds which of deploy's configs, models and uploads something else in the region refers to.

A reference is any string in a description, whichever field holds it. So a field that SageMaker adds
later counts too, and a coincidence of names only leaves a resource in place.
"""

import datetime
from collections.abc import Collection, Iterator
from typing import Any

from slotwise.common.types import Json
from slotwise.sagemaker import calls, components

# A model can name an archive from the moment of its upload, a little before deploy's own model.
_UPLOAD_TO_MODEL = datetime.timedelta(hours=1)
Created = dict[str, datetime.datetime]  # the creation time of each resource, by its name


def _listing(client: Any, method: str, key: str, **filters: str) -> list[Json]:
    return [item for page in client.get_paginator(method).paginate(**filters) for item in page[key]]


def list_configs(client: Any) -> Created:
    found = _listing(client, "list_endpoint_configs", "EndpointConfigs")
    return {one["EndpointConfigName"]: one["CreationTime"] for one in found}


def list_models(client: Any) -> Created:
    found = _listing(client, "list_models", "Models")
    return {one["ModelName"]: one["CreationTime"] for one in found}


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


class Usage:
    """What stays when the endpoint `leaving`, if any, and the resources named in `ours` go."""

    def __init__(
        self,
        client: Any,
        leaving: str | None,
        configs: Created,
        models: Created,
        ours: Collection[str],
    ) -> None:
        self._names: set[str] = set()
        self._sources: set[str] = set()  # S3 URLs in models, each of which may be a prefix
        self._add_endpoints(client, leaving, configs, models)
        for job in _listing(
            client, "list_transform_jobs", "TransformJobSummaries", StatusEquals="InProgress"
        ):
            described = client.describe_transform_job(TransformJobName=job["TransformJobName"])
            self._names.add(described["ModelName"])

        # A config or a model that nothing runs may be what its owner would roll back to. Describing
        # all of a large account's would take minutes, and those older than ours cannot name ours.
        times = [each[name] for each in (configs, models) for name in ours if name in each]
        since = min(times) - _UPLOAD_TO_MODEL

        def may_refer(name: str, created: datetime.datetime) -> bool:
            return name in self._names or (name not in ours and created >= since)

        for name, created in configs.items():
            if may_refer(name, created):
                config = calls.describe(client, "describe_endpoint_config", EndpointConfigName=name)
                self._names.update(strings_in(config))
        for name, created in models.items():
            if may_refer(name, created):
                model = calls.describe(client, "describe_model", ModelName=name)
                self._sources.update(text for text in strings_in(model) if text.startswith("s3://"))

    def _add_endpoints(
        self, client: Any, leaving: str | None, configs: Created, models: Created
    ) -> None:
        for listed in _listing(client, "list_endpoints", "Endpoints"):
            name = listed["EndpointName"]
            if name == leaving:
                continue
            endpoint = calls.describe(client, "describe_endpoint", EndpointName=name)
            if endpoint is None:
                continue
            self._names.update(strings_in([endpoint, components.on_endpoint(client, name)]))
            if endpoint.get("EndpointConfigName") not in configs:
                # Its config has been deleted, so it may run any model that existed at the time.
                changed = endpoint["LastModifiedTime"]
                self._names.update(model for model, made in models.items() if made <= changed)

    def needs(self, name_or_url: str) -> bool:
        return name_or_url in self._names or name_or_url.startswith(tuple(self._sources))
