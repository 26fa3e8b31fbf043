"""A dialect that Slotwise does not have, on the scripted engine. It is a DJL entry point too."""

import sys

import orjson

import slotwise.engines
from slotwise.common.checks import string
from slotwise.dialects.base import Dialect
from slotwise.dialects.registry import DIALECTS
from slotwise.protocol.events import TextDelta
from slotwise.protocol.jobs import GenerateJob, Text
from tests.support.scripted import load


class ShoutDialect(Dialect):
    """Takes {"say": TEXT}, and answers {"shout": TEXT} in capitals, whole or streamed."""

    routes = ("/shout",)

    def claims(self, body, headers):
        return "say" in body

    def parse(self, request):
        job = GenerateJob([Text(request.fields.take("say", string, ""))])
        job.spellings["prompt"] = "say"
        return job, self.Renderer(self.choose_framing(request, "jsonlines"))

    def error(self, error):
        return {"whisper": error.message}

    class Renderer:
        def __init__(self, framing):
            self.framing, self.content_type = framing, framing.content_type
            self.streams = self.wants_every_token = framing.streams

        def record(self, output, events):
            text = "".join(event.text for event in events if isinstance(event, TextDelta))
            return self.framing.record(orjson.dumps({"shout": text.upper()}))

        def end(self, outputs):
            if self.streams:
                return b""
            return self.framing.whole(orjson.dumps({"shout": outputs[0].text.upper()}))

        def error(self, error):
            return self.framing.error(orjson.dumps({"whisper": error.message}))


DIALECTS.append(ShoutDialect)
slotwise.engines.load = load

if __name__ == "__main__":
    from slotwise.cli import main

    main()
elif "--entry-point" in sys.argv:
    from slotwise.handler import *  # noqa: F403
