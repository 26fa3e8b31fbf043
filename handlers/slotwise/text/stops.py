"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Watches a stream of text for stop strings, holding back whatever could begin one."""

    __slots__ = ("_firsts", "_held", "_include", "_stops", "after_match", "matched")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops = stops
        self._firsts = {stop[0] for stop in stops}
        self._include = include
        self._held = ""
        self.matched: str | None = None
        self.after_match = ""

    def feed(self, text: str) -> str:
        """Return the text that is now safe to send."""
        if not self._held and self._firsts.isdisjoint(text):
            return text
        text = self._held + text
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            end, start, self.matched = min(found)  # the first to be complete
            self._held, self.after_match = "", text[end:]
            return text[: end if self._include else start]
        safe = len(text)
        for at, char in enumerate(text):
            if char in self._firsts:
                tail = text[at:]
                if any(stop.startswith(tail) for stop in self._stops):
                    safe = at
                    break
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
