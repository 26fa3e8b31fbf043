"""How the LMI schema differs from one of DJL's modes to the next."""

from dataclasses import dataclass, field, replace

from slotwise.common.types import Json
from slotwise.settings.model import ReplyStyle


@dataclass(frozen=True, slots=True)
class Style:
    max_tokens: int = 30
    samples: bool | None = None  # None: only when a temperature is given
    use_generation_config: bool = False
    full_text: bool = False
    details: bool = False
    in_array: bool = False
    ending: bytes = b""
    stream_kind: str = "jsonlines"
    logprob_key: str = "log_prob"
    # Async mode's records carry the index, null placeholders and the seed, but not the inputs.
    padded: bool = False
    stream_reasons: dict[str, str] = field(default_factory=dict)


ROLLING = Style()
TGI = Style(details=True, in_array=True, stream_kind="sse", logprob_key="logprob")
TGI_ROUTE = replace(TGI, details=False, in_array=False, max_tokens=100)
ASYNC = Style(
    samples=True,
    use_generation_config=True,
    ending=b"\n",
    logprob_key="logprob",
    padded=True,
    stream_reasons={"eos_token": "stop", "stop_sequence": "stop"},
)


def style_of(name: ReplyStyle, generation_config: Json) -> Style:
    if name != "dynamic":
        return {"rolling": ROLLING, "tgi": TGI, "async": ASYNC}[name]
    # LMI runs dynamic batches through transformers, whose defaults are the model's own.
    most = generation_config.get("max_new_tokens")
    return Style(
        max_tokens=most if isinstance(most, int) else 20,
        samples=True if generation_config.get("do_sample") else None,
        use_generation_config=True,
        full_text=True,
        in_array=True,
    )
