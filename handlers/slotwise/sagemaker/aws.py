"""boto3, which is an optional dependency, and its failures in one line."""

import contextlib
from collections.abc import Iterator
from typing import Any

from slotwise.common.errors import LoadError


@contextlib.contextmanager
def session(region: str | None) -> Iterator[Any]:
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise LoadError("this needs boto3; install Slotwise with its [sagemaker] extra") from None
    try:
        yield boto3.Session(region_name=region)
    except (BotoCoreError, ClientError, boto3.exceptions.Boto3Error) as error:
        raise LoadError(f"AWS: {error}") from None
