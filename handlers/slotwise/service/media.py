"""Gets the bytes of a chat's pictures, sounds and videos, from the places that the operator allows.

The engines never see an address, so their own fetching, which allows every host, is never used.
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
from slotwise.service.workers import Pool
from slotwise.settings.model import Settings

_MOST_REDIRECTS = 5


def _refuse(part: MediaPart, problem: str) -> RequestError:
    return RequestError(f"{part.where} {problem}", param="prompt")


class _Budget:
    """The bytes that one request's parts may still have."""

    def __init__(self, most: int) -> None:
        self._most = self._left = most

    def take(self, part: MediaPart, size: int) -> None:
        self._left -= size
        if self._left < 0:
            limit = f"{self._most} bytes (option.max_media_bytes)"
            raise _refuse(part, f"is too large: the request's media together may have {limit}")


def _decode(part: MediaPart, budget: _Budget) -> None:
    comma = part.url.find(",", 0, 256)
    head = part.url[len("data:") : max(comma, 0)].lower()
    if not head.endswith(";base64"):
        raise _refuse(part, "must have the form data:TYPE;base64,DATA")
    budget.take(part, (len(part.url) - comma - 1) * 3 // 4)
    try:
        part.data = bytes(from_base64(part.url[comma + 1 :]))
    except ValueError:
        raise _refuse(part, "is not valid base64") from None
    part.content_type = head.partition(";")[0]


class MediaFetcher:
    def __init__(self, settings: Settings, info: EngineInfo, threads: Pool) -> None:
        self._settings, self._info, self._threads = settings, info, threads
        self._hosts = set((settings.allowed_media_domains or "").lower().replace(",", " ").split())
        folder = settings.allowed_local_media_path
        self._folder = (settings.model_dir / folder).resolve() if folder else None

    async def fetch(self, parts: list[MediaPart]) -> None:
        self._check_counts(parts)
        budget, remote = _Budget(self._settings.max_media_bytes), []
        for part in parts:
            scheme = part.url[:8].partition(":")[0].lower()
            if scheme in ("http", "https"):
                remote.append(part)
            elif scheme in ("data", "file"):
                await self._threads.run(_decode if scheme == "data" else self._read, part, budget)
            else:
                raise _refuse(part, "must have a data:, https:, http: or file: address")
        if remote:
            await self._download_all(remote, budget)
        for part in parts:
            part.url = ""

    def _check_counts(self, parts: list[MediaPart]) -> None:
        counts: Counter[str] = Counter()
        for part in parts:
            counts[part.kind] += 1
            most = self._info.media.get(part.kind, 0)
            if not most:
                reason = self._info.refusals.get(part.kind, f"this model takes no {part.kind}")
                raise _refuse(part, f"is refused: {reason}")
            if counts[part.kind] > most:
                limit = "the model, or option.limit_mm_per_prompt,"
                raise _refuse(part, f"is one {part.kind} too many: {limit} allows {most}")
            if counts.total() > self._settings.max_media_items:
                limit = f"option.max_media_items is {self._settings.max_media_items}"
                raise _refuse(part, f"is one part too many: {limit}")

    def _read(self, part: MediaPart, budget: _Budget) -> None:
        try:
            path = Path(os.path.realpath(unquote(urlsplit(part.url).path)))
            if not (self._folder and path.is_relative_to(self._folder)):
                raise _refuse(part, "is a file outside option.allowed_local_media_path")
            if not path.is_file():  # reading a pipe would never end
                raise _refuse(part, "is not a file")
            budget.take(part, size := path.stat().st_size)
            with path.open("rb") as file:
                part.data = file.read(size)
        except (OSError, ValueError) as error:
            raise _refuse(part, f"cannot be read: {type(error).__name__}") from None

    @functools.cached_property
    def _transport(self) -> Any:
        """A bare transport keeps no cookies between callers, and follows no redirect by itself."""
        import httpx

        return httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    async def _download_all(self, parts: list[MediaPart], budget: _Budget) -> None:
        await self._threads.run(getattr, self, "_transport")  # it reads the certificates once
        seconds = self._settings.media_fetch_timeout
        tasks = {asyncio.create_task(self._download(part, budget)): part for part in parts}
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

    async def _download(self, part: MediaPart, budget: _Budget) -> None:
        import httpx

        headers = {"Accept-Encoding": "identity", "User-Agent": "slotwise"}
        try:
            url = httpx.URL(part.url)
            for _ in range(_MOST_REDIRECTS + 1):
                self._check_host(part, url)
                request = httpx.Request("GET", url, headers=headers)
                response = await self._transport.handle_async_request(request)
                try:
                    if not response.has_redirect_location:
                        return await self._receive(part, response, budget)
                    url = url.join(response.headers["location"])
                finally:
                    await response.aclose()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
            # Not its message, since an address may hold a signature.
            raise _refuse(part, f"could not be fetched: {type(error).__name__}") from None
        raise _refuse(part, f"was redirected more than {_MOST_REDIRECTS} times")

    async def _receive(self, part: MediaPart, response: Any, budget: _Budget) -> None:
        if response.status_code != 200:
            raise _refuse(part, f"could not be fetched: its host answered {response.status_code}")
        chunks = []
        async for chunk in response.aiter_raw():
            budget.take(part, len(chunk))
            chunks.append(chunk)
        part.data = b"".join(chunks)
        part.content_type = response.headers.get("content-type", "").partition(";")[0]
