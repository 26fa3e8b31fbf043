"""The page at `GET /`, and the view of the batch that it shows. Neither has any caller's text."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from slotwise.common.logs import label
from slotwise.common.types import Json
from slotwise.service.service import Service
from slotwise.settings.tenants import UNKNOWN_TENANT

BATCH_PATH = "/batch"
FILES = {"/": "index.html", "/page.css": "page.css", "/page.js": "page.js"}
_FOLDER = Path(__file__).with_name("static")
_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
_MOST_ROWS = 512


def _batch(service: Service) -> Json:
    running: list[Json] = []
    waiting: list[Json] = []
    places = service.scheduler.places.values()
    slots = {place.ticket.run.sequence.key: place.slot for place in places}
    for exchange in sorted(service.exchanges, key=lambda exchange: exchange.arrived):
        who = {"id": label(exchange.id), "tenant": label(exchange.tenant or UNKNOWN_TENANT)}
        unfinished = [each for each in exchange.runs if not each.output.finished]
        started = [each for each in unfinished if each.sequence.key in slots]
        for each in started:
            sequence = each.sequence
            running.append(
                {
                    "slot": slots[sequence.key],
                    **who,
                    "adapter": sequence.adapter.name if sequence.adapter else None,
                    "prompt_tokens": sequence.prompt_length,
                    "output_tokens": len(each.output.ids),
                    "max_tokens": sequence.max_tokens,
                }
            )
        if len(unfinished) > len(started) or not exchange.runs:
            waiting.append({**who, "sequences": len(unfinished) - len(started)})
    adapters: list[Json] = [
        {"name": name, "state": entry.state.name.lower(), "running": entry.running}
        for name, entry in service.adapters.entries.items()
    ]
    lists = {"running": sorted(running, key=lambda row: row["slot"]), "waiting": waiting}
    lists["adapters"] = sorted(adapters, key=lambda row: (-row["running"], row["name"]))
    return {
        "batch_size": service.batch_size,
        "counts": {name: len(rows) for name, rows in lists.items()},
        **{name: rows[:_MOST_ROWS] for name, rows in lists.items()},
    }


def routes(service: Service) -> list[Route]:
    async def file(request: Request) -> Response:
        return FileResponse(_FOLDER / FILES[request.scope["path"]], headers=_POLICY)

    async def batch(_: Request) -> Response:
        return JSONResponse(_batch(service), headers={"Cache-Control": "no-store"})

    return [Route(BATCH_PATH, batch), *(Route(path, file) for path in FILES)]
