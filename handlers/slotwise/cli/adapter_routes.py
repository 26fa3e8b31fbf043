"""Calls a server's /adapters routes, and confirms that each change took effect."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from slotwise.common.errors import LoadError, printable
from slotwise.common.types import Json
from slotwise.hosts.djl.outcomes import HEADER
from slotwise.sagemaker.client import RefusedError, refusal

_TIMEOUT_SECONDS = 600


class AdapterRoutes:
    def __init__(self, url: str, key: str | None) -> None:
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def _ask(self, method: str, path: str, **arguments: Any) -> Json:
        import httpx

        address = self._url + path
        headers = {**self._headers, **arguments.pop("headers", {})}
        try:
            reply = httpx.request(
                method, address, headers=headers, timeout=_TIMEOUT_SECONDS, **arguments
            )
            if reply.status_code != 200:
                raise refusal(reply.status_code, reply.content)
            return dict(reply.json())
        except (httpx.HTTPError, ValueError, TypeError) as error:
            raise LoadError(f"the request to {address} failed: {error}") from None

    def _outcomes(self, sources: dict[str, str]) -> Json | None:
        """Ask the handler behind DJL's async mode. Return None if the server is anything else."""
        try:
            reply = self._ask("POST", "/invocations", json=sources, headers={HEADER: "true"})
        except RefusedError:
            return None
        return reply.get("adapter_outcomes")

    def _change(self, path: str, name: str, src: str) -> str | None:
        """Return the reason for a refusal that came after DJL had answered 200."""
        reply = self._ask("POST", path, params={"name": name, "src": src})
        if str(reply.get("status")).startswith("Adapter "):  # only the handler writes that
            return None
        outcomes = self._outcomes({name: src})
        if outcomes is None:
            raise LoadError("the server took the call, but did not confirm the change; see its log")
        return printable(outcomes[name]) if outcomes[name] else None

    def add(self, name: str, src: str) -> None:
        if reason := self._change("/adapters", name, src):
            self.remove(name)  # DJL has recorded the name, and would refuse it a second time
            raise LoadError(reason)

    def update(self, name: str, src: str) -> None:
        if reason := self._change(f"/adapters/{quote(name, safe='')}/update", name, src):
            raise LoadError(reason)

    def remove(self, name: str) -> None:
        self._ask("DELETE", f"/adapters/{quote(name, safe='')}")

    def rows(self) -> Iterator[tuple[str, str, str]]:
        """Yield each adapter's name, state and source."""
        token = "0"
        while token:
            page = self._ask("GET", "/adapters", params={"next_page_token": token})
            sources = {one["name"]: one.get("src", "") for one in page["adapters"]}
            problems = {one["name"]: one.get("error") for one in page["adapters"]}
            if sources and not page.get("reportsErrors"):
                problems = self._outcomes(sources) or problems
            for name, src in sources.items():
                yield name, problems[name] or "registered", src
            token = page.get("nextPageToken", "")
