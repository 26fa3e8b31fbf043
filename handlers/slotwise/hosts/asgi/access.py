"""Who may use which route: the callers' key, the admin key, and model.py's `on_caller`."""

import hmac

from pydantic import SecretStr
from starlette.types import Scope

from slotwise.common.context import Caller
from slotwise.common.errors import RequestError
from slotwise.hosts.asgi import page
from slotwise.hosts.asgi.adapters import ADAPTER_PATHS
from slotwise.hosts.asgi.invoke import headers_of
from slotwise.service.service import Service

HEALTH = ("/ping", "/health")


def is_for_operators(path: str) -> bool:
    """These show every tenant's names, ids or tokens, or change what every tenant is served."""
    bare = path.rstrip("/\n")  # older releases of Starlette route a path despite a last newline
    return bare in (page.BATCH_PATH, "/metrics") or bool(ADAPTER_PATHS.match(path))


def _check_key(scope: Scope, keys: list[SecretStr], name: str) -> None:
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    # Anthropic's clients send their key in a header of its own.
    sent = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
    expected = [key.get_secret_value().encode() for key in keys]
    if not any(hmac.compare_digest(given.strip(), key) for given in sent for key in expected):
        if any(sent):
            raise RequestError(f"the key was not accepted as the {name} key", 401)
        raise RequestError(f"send the {name} key as Authorization: Bearer KEY", 401)


async def caller_of(service: Service, scope: Scope) -> Caller:
    return await service.callers.identify_alone(headers_of(scope), service.lobby)


async def check(service: Service, scope: Scope, is_operators: bool) -> None:
    settings, path = service.settings, scope["path"]
    if path in HEALTH or (path in page.FILES and scope["method"] == "GET"):
        return
    if is_operators and settings.admin_key:
        return _check_key(scope, [settings.admin_key], "admin")
    if settings.api_key:
        _check_key(scope, [settings.api_key, *settings.other_api_keys], "API")
    if is_operators and await service.callers.is_customer(headers_of(scope), service.lobby):
        raise RequestError("this route is the operator's; it needs option.admin_key", 403)
