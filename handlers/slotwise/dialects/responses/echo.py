"""The fields in which a Responses reply repeats its request. The schema requires each of them."""

from dataclasses import replace

from slotwise.admission.options import OptionChecker
from slotwise.common.checks import anything
from slotwise.common.types import Json
from slotwise.dialects.fields import Fields
from slotwise.protocol.jobs import GenerateJob

_NO_EFFECT = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
FIXED: Json = {
    "store": False,
    "background": False,
    "previous_response_id": None,
    "max_tool_calls": None,
    "top_logprobs": 0,
    "service_tier": "default",
}


def read_labels(fields: Fields) -> Json:
    """These change nothing, so a value that is not a text is left out and not refused."""
    metadata = fields.take("metadata", anything)
    pairs = metadata.items() if isinstance(metadata, dict) else ()
    labels: Json = {"metadata": {key: value for key, value in pairs if isinstance(value, str)}}
    for name in ("safety_identifier", "prompt_cache_key"):
        value = fields.take(name, anything)
        labels[name] = value if isinstance(value, str) else None
    return labels


def text_settings(text: Json) -> Json:
    given = text.get("format")
    spec = given if isinstance(given, dict) else {"type": "text"}
    if spec.get("type") == "json_schema":
        spec = {"name": "", "description": None, **spec, "strict": bool(spec.get("strict"))}
    return {"format": spec}


def tool_choice(sent: object) -> object:
    if not isinstance(sent, dict):
        return sent
    if sent.get("type") == "allowed_tools":
        nested = sent.get("allowed_tools")  # as chat completions have it
        given = {**sent, **nested} if isinstance(nested, dict) else sent
        tools = [tool_choice(tool) for tool in given["tools"]]
        return {"type": "allowed_tools", "mode": given.get("mode", "auto"), "tools": tools}
    named = {**sent, "type": sent.get("type") or "function"}
    nested = named.pop("function", None)
    return {**named, "name": nested["name"]} if "name" not in named else named


def sampling(job: GenerateJob, checker: OptionChecker) -> Json:
    """Return the values in use, with the model's defaults. The job must have been admitted."""
    given = {name: value for name, value in job.options.items() if name in _NO_EFFECT}
    used = checker.check_job(replace(job, options=given))
    values = {name: used.get(name, usual) for name, usual in _NO_EFFECT.items()}
    return {**values, "max_output_tokens": job.max_tokens}
