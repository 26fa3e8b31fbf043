"""The page at `GET /`, and the view of the batch that it shows. Neither has any caller's text."""

from collections import Counter
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from slotwise.adapters.registration import Registration
from slotwise.adapters.splits import Alias
from slotwise.common import limits
from slotwise.common.errors import printable
from slotwise.common.types import Json
from slotwise.scheduling.tickets import Place
from slotwise.service.exchange import Exchange
from slotwise.service.service import Service
from slotwise.settings.tenants import UNKNOWN_TENANT

BATCH_PATH = "/batch"
FILES = {
    "/": "index.html",
    **{f"/{name}": name for name in ("page.css", "page.js", "tables.js", "common.js")},
}
_FOLDER = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",  # so that a browser never mixes the files of two releases
}
_MOST_ROWS = 512


def _shown(name: str) -> str:
    return printable(name[: limits.ID_LENGTH])


def _running_places(service: Service) -> list[Place]:
    """Leave out the sequences that wait in the engine's own queue, which no engine reports.

    One that has a token runs. Of the others, as many as the batch has room for are in prefill.
    """
    places = service.scheduler.places.values()
    generating = [place for place in places if place.tokens]
    others = [place for place in places if not place.tokens]
    if service.info.orders_its_queue:
        others.sort(key=_order_in_engine)
    return generating + others[: max(service.batch_size - len(generating), 0)]


def _order_in_engine(place: Place) -> tuple[int, int]:
    sequence = place.ticket.run.sequence
    return sequence.priority, sequence.queue_position


def _as_typed(text: str) -> str:
    """Headers are read as Latin-1, but most clients write them in UTF-8."""
    try:
        return _shown(text.encode("latin-1").decode())
    except UnicodeError:
        return _shown(text)


def _who(exchange: Exchange) -> Json:
    return {"id": _as_typed(exchange.id), "tenant": _as_typed(exchange.tenant or UNKNOWN_TENANT)}


def _requests(service: Service, places: list[Place]) -> dict[str, list[Json]]:
    running: list[Json] = []
    waiting: list[Json] = []
    place_of = {place.ticket.run: place for place in places}
    for exchange in sorted(service.exchanges, key=lambda exchange: exchange.arrived):
        unfinished = [run for run in exchange.runs if not run.output.finished]
        started = [run for run in unfinished if run in place_of]
        for run in started:
            entry = place_of[run].ticket.entry
            running.append(
                {
                    "slot": place_of[run].slot,
                    **_who(exchange),
                    "adapter": _shown(entry.name) if entry else None,
                    "adapter_version": entry.version if entry else None,
                    "prompt_tokens": run.sequence.prompt_length,
                    "output_tokens": len(run.output.ids),
                    "max_tokens": run.sequence.max_tokens,
                }
            )
        if len(unfinished) > len(started) or not exchange.runs:
            waiting.append({**_who(exchange), "sequences": len(unfinished) - len(started)})
    return {"running": sorted(running, key=lambda row: row["slot"]), "waiting": waiting}


def _state(service: Service, entry: Registration) -> str:
    if not entry.retired:
        return entry.state.name.lower()
    return "replaced" if service.adapters.knows(entry.name) else "deleted"


def _problem(entry: Registration) -> str | None:
    problem = entry.reason or entry.warning
    return printable(problem) if problem and not entry.retired else None


def _adapters(service: Service, places: list[Place]) -> list[Json]:
    """List each name's current version, and every older one that a request still holds."""
    running = Counter(place.ticket.entry for place in places)
    held = [entry for exchange in service.exchanges for entry in exchange.lease.entries if entry]
    busy = {entry.name for entry in running if entry}
    entries = sorted(
        {*service.adapters.entries.values(), *held},
        key=lambda entry: (entry.name not in busy, entry.name, entry.retired, entry.version),
    )
    return [
        {
            "name": _shown(entry.name),
            "version": entry.version or None,
            "state": _state(service, entry),
            "running": running[entry],
            "problem": _problem(entry),
        }
        for entry in entries
    ]


def _alias(alias: Alias) -> Json:
    shares = alias.split.shares if alias.split else {}
    return {
        "name": _shown(alias.name),
        "shares": [{"adapter": _shown(name), "share": share} for name, share in shares.items()],
        "problem": printable(alias.problem or "") or None,
    }


def _engine_problem(service: Service) -> str | None:
    if service.supervisor.failure:
        return printable(service.supervisor.failure.message)
    return "the engine is restarting" if service.supervisor.is_restarting else None


def _batch(service: Service) -> Json:
    places, aliases = _running_places(service), service.adapters.aliases
    lists = _requests(service, places)
    lists["adapters"] = _adapters(service, places)
    lists["aliases"] = [_alias(aliases[name]) for name in sorted(aliases)]
    return {
        "batch_size": service.batch_size,
        "problem": _engine_problem(service),
        "counts": {name: len(rows) for name, rows in lists.items()},
        **{name: rows[:_MOST_ROWS] for name, rows in lists.items()},
    }


def routes(service: Service) -> list[Route]:
    async def file(request: Request) -> Response:
        return FileResponse(_FOLDER / FILES[request.scope["path"]], headers=_HEADERS)

    async def batch(_: Request) -> Response:
        return JSONResponse(_batch(service), headers={"Cache-Control": "no-store"})

    return [Route(BATCH_PATH, batch), *(Route(path, file) for path in FILES)]
