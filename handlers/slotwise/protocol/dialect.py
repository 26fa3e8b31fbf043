"""What hosts and the service know of dialects."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class RawRequest:
    """A request as a host received it."""

    headers: dict[str, str]  # names in lower case, with custom attributes among them
    body: bytes | bytearray
    route: str | None = None  # chat, completions, generate or generate_stream, if the host knows
    query: dict[str, str] = field(default_factory=dict)
    host_id: str | None = None  # an id that the host generated and will send back itself
