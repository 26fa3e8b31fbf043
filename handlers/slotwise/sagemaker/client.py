"""Sends a request to a URL or to an endpoint, and yields its reply as it comes."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from slotwise.common.errors import LoadError
from slotwise.sagemaker import aws
from slotwise.sagemaker.records import error_of

_READ_SECONDS = 600
_LONGEST_INFERENCE_ID = 64


class Request(NamedTuple):
    body: bytes
    content_type: str = "application/json"
    streams: bool = False
    inference_id: str | None = None
    route: str = "/invocations"  # it applies only to a target that has a `base_url`


class RefusedError(LoadError):
    """The server answered, but not with 200."""

    def __init__(self, message: str, status: int, body: bytes, retry_after: str | None) -> None:
        super().__init__(message)
        self.status, self.body, self.retry_after = status, body, retry_after


def refusal(status: int, body: bytes, retry_after: str | None = None) -> RefusedError:
    try:
        reason = error_of(json.loads(body))
    except (ValueError, RecursionError):
        reason = None
    message = f"the server answered {status}: {reason or body.decode(errors='replace')}"
    return RefusedError(message, status, body, retry_after)


def is_url(target: str) -> bool:
    if re.match(r"https?://", target):
        return True
    if not re.fullmatch(r"[a-zA-Z0-9-]+(/[a-zA-Z0-9-]+)?", target):
        raise LoadError(f"{target} is neither an endpoint's name nor a URL that starts with http")
    return False


def base_url(target: str) -> str | None:
    """Return the URL that routes are added to, unless the target is one route or an endpoint."""
    if not is_url(target):
        return None
    url = target.rstrip("/")
    if url.endswith("/v1") or not urlsplit(url).path:
        return url.removesuffix("/v1")
    return None


class Client(Protocol):
    def send(self, request: Request) -> Iterator[bytes]:
        """Raise RefusedError or, if there is no answer, LoadError. Threads may share a client."""


class _UrlClient:
    def __init__(self, http: Any, url: str) -> None:
        self._http, self._url, self._base = http, url, base_url(url)

    def send(self, request: Request) -> Iterator[bytes]:
        import httpx

        headers = {"Content-Type": request.content_type}
        url = self._base + request.route if self._base else self._url
        try:
            with self._http.stream("POST", url, content=request.body, headers=headers) as reply:
                if reply.status_code != 200:
                    raise refusal(reply.status_code, reply.read(), reply.headers.get("Retry-After"))
                yield from reply.iter_bytes()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise LoadError(f"the request to {url} failed: {error}") from None


def _sagemaker_failure(error: Any) -> LoadError:
    """SageMaker's own refusals have a status only if it is busy, or the body is too large."""
    http, message = error.response.get("ResponseMetadata", {}), f"AWS: {error}"
    is_throttled = error.response.get("Error", {}).get("Code") == "ThrottlingException"
    status = 429 if is_throttled else http.get("HTTPStatusCode")
    if status not in (413, 429, 503):
        return LoadError(message)
    retry_after = http.get("HTTPHeaders", {}).get("retry-after")
    return RefusedError(message, status, message.encode(), retry_after)


class _EndpointClient:
    def __init__(self, runtime: Any, target: str) -> None:
        name, _, component = target.partition("/")
        self._runtime, self._names = runtime, {"EndpointName": name}
        if component:
            self._names["InferenceComponentName"] = component

    def send(self, request: Request) -> Iterator[bytes]:
        from botocore.exceptions import BotoCoreError, ClientError
        from urllib3.exceptions import HTTPError

        call = {**self._names, "Body": request.body, "ContentType": request.content_type}
        if request.inference_id and len(request.inference_id) <= _LONGEST_INFERENCE_ID:
            call["InferenceId"] = request.inference_id
        try:
            if not request.streams:
                yield self._runtime.invoke_endpoint(**call)["Body"].read()
                return
            for event in self._runtime.invoke_endpoint_with_response_stream(**call)["Body"]:
                yield event.get("PayloadPart", {}).get("Bytes", b"")
        except self._runtime.exceptions.ModelError as error:
            original = error.response.get("OriginalMessage") or str(error)
            raise refusal(
                error.response.get("OriginalStatusCode", 424), original.encode()
            ) from None
        except ClientError as error:
            raise _sagemaker_failure(error) from None
        except (BotoCoreError, HTTPError) as error:
            raise LoadError(f"AWS: {error}") from None


@contextlib.contextmanager
def connect(
    target: str, region: str | None, api_key: str | None, connections: int = 1
) -> Iterator[Client]:
    """`target` is a URL, an endpoint's name, or ENDPOINT/COMPONENT."""
    if is_url(target):
        import httpx

        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        limits = httpx.Limits(max_connections=connections)
        with httpx.Client(headers=headers, timeout=_READ_SECONDS, limits=limits) as http:
            yield _UrlClient(http, target)
        return
    with aws.session(region) as session:
        from botocore.config import Config

        config = Config(
            read_timeout=_READ_SECONDS,
            retries={"total_max_attempts": 1},
            max_pool_connections=connections,
        )
        yield _EndpointClient(session.client("sagemaker-runtime", config=config), target)
