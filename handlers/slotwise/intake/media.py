"""Gets the bytes of a chat's pictures, sounds and videos, from the places that the operator allows.

The engines never see a URL, so their own fetching, which allows every host, is never used.
"""

import asyncio
import functools
import os
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from slotwise.common.encoding import from_base64
from slotwise.common.errors import RequestError, show
from slotwise.protocol.chat import MediaPart
from slotwise.protocol.engine import EngineInfo
from slotwise.scheduling.pool import FairPool
from slotwise.settings.model import Settings

_MAX_REDIRECTS = 5


def _refuse(part: MediaPart, problem: str) -> RequestError:
    return RequestError(f"{part.where} {problem}", param="prompt")


class _Allowance:
    """The bytes that one request's parts may still have."""

    def __init__(self, maximum: int) -> None:
        self._maximum = self._left = maximum

    def take(self, part: MediaPart, size: int) -> None:
        self._left -= size
        if self._left < 0:
            limit = f"{self._maximum} bytes (option.max_media_bytes)"
            raise _refuse(part, f"is too large: the request's media together may have {limit}")


def _decode(part: MediaPart, allowance: _Allowance) -> None:
    comma = part.url.find(",", 0, 256)
    head = part.url[len("data:") : max(comma, 0)].lower()
    if not head.endswith(";base64"):
        raise _refuse(part, "must have the form data:TYPE;base64,DATA")
    allowance.take(part, (len(part.url) - comma - 1) * 3 // 4)
    try:
        part.data = bytes(from_base64(part.url[comma + 1 :]))
    except ValueError:
        raise _refuse(part, "is not valid base64") from None
    part.content_type = head.partition(";")[0]


class MediaFetcher:
    def __init__(self, settings: Settings, info: EngineInfo, pool: FairPool) -> None:
        self._settings, self._info, self._pool = settings, info, pool
        self._reading = pool.lane(16, 4)
        self._hosts = set((settings.allowed_media_domains or "").lower().replace(",", " ").split())
        folder = settings.allowed_local_media_path
        self._folder = (settings.model_dir / folder).resolve() if folder else None

    async def fetch(self, parts: list[MediaPart], tenant: str) -> None:
        self._check_counts(parts)
        allowance, remote = _Allowance(self._settings.max_media_bytes), []
        for part in parts:
            scheme = part.url[:8].partition(":")[0].lower()
            if scheme in ("http", "https"):
                remote.append(part)
            elif scheme == "data":
                await self._pool.sized(len(part.url)).run(tenant, _decode, part, allowance)
            elif scheme == "file":
                await self._reading.run(tenant, self._read, part, allowance)
            else:
                raise _refuse(part, "must have a data:, https:, http: or file: URL")
        if remote:
            # Making the transport reads the certificates, once.
            await self._reading.run(tenant, getattr, self, "_transport")
            await self._download_all(remote, allowance)
        for part in parts:
            part.url = ""

    def _check_counts(self, parts: list[MediaPart]) -> None:
        counts: Counter[str] = Counter()
        for part in parts:
            counts[part.kind] += 1
            maximum = self._info.media.get(part.kind, 0)
            if not maximum:
                reason = self._info.refusals.get(part.kind, f"this model takes no {part.kind}")
                raise _refuse(part, f"is refused: {reason}")
            if counts[part.kind] > maximum:
                limit = "the model, or option.limit_mm_per_prompt,"
                raise _refuse(part, f"is one {part.kind} too many: {limit} allows {maximum}")
            if counts.total() > self._settings.max_media_items:
                limit = f"option.max_media_items is {self._settings.max_media_items}"
                raise _refuse(part, f"is one part too many: {limit}")

    def _read(self, part: MediaPart, allowance: _Allowance) -> None:
        try:
            path = Path(os.path.realpath(unquote(urlsplit(part.url).path)))
            if not (self._folder and path.is_relative_to(self._folder)):
                raise _refuse(part, "is a file outside option.allowed_local_media_path")
            if not path.is_file():  # reading a pipe would never end
                raise _refuse(part, "is not a file")
            allowance.take(part, size := path.stat().st_size)
            with path.open("rb") as file:
                part.data = file.read(size)
        except (OSError, ValueError) as error:
            raise _refuse(part, f"cannot be read: {type(error).__name__}") from None

    @functools.cached_property
    def _transport(self) -> Any:
        """A bare transport keeps no cookies between callers, and follows no redirect by itself."""
        import httpx

        return httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    async def _download_all(self, parts: list[MediaPart], allowance: _Allowance) -> None:
        seconds = self._settings.media_fetch_timeout
        tasks = {asyncio.create_task(self._download(part, allowance)): part for part in parts}
        try:
            done, late = await asyncio.wait(
                tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION
            )
            for task in done:
                task.result()
            for task in late:
                limit = f"{seconds:g} s (option.media_fetch_timeout)"
                raise _refuse(tasks[task], f"did not arrive within {limit}")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _check_host(self, part: MediaPart, url: Any) -> None:
        names = {url.host, f"{url.host}:{url.port or (443 if url.scheme == 'https' else 80)}"}
        if url.scheme not in ("http", "https") or not names & self._hosts:
            host = show(url.host)
            raise _refuse(part, f"leads to {host}, which is not in option.allowed_media_domains")

    async def _download(self, part: MediaPart, allowance: _Allowance) -> None:
        import httpx

        headers = {"Accept-Encoding": "identity", "User-Agent": "slotwise"}
        try:
            url = httpx.URL(part.url)
            for _ in range(_MAX_REDIRECTS + 1):
                self._check_host(part, url)
                request = httpx.Request("GET", url, headers=headers)
                response = await self._transport.handle_async_request(request)
                try:
                    if not response.has_redirect_location:
                        return await self._receive(part, response, allowance)
                    url = url.join(response.headers["location"])
                finally:
                    await response.aclose()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
            # Not its message, since a URL may hold a signature.
            raise _refuse(part, f"could not be fetched: {type(error).__name__}") from None
        raise _refuse(part, f"was redirected more than {_MAX_REDIRECTS} times")

    async def _receive(self, part: MediaPart, response: Any, allowance: _Allowance) -> None:
        if response.status_code != 200:
            raise _refuse(part, f"could not be fetched: its host answered {response.status_code}")
        chunks = []
        async for chunk in response.aiter_raw():
            allowance.take(part, len(chunk))
            chunks.append(chunk)
        part.data = b"".join(chunks)
        part.content_type = response.headers.get("content-type", "").partition(";")[0]
