"""The model.py files of the recorded deployments, as users of the released commit wrote them."""

HOOKS = """
import slotwise


@slotwise.on_request
def read(body):
    if "returns" in body:
        return body["returns"]
    if "question" not in body:
        return body
    request = {"inputs": body["question"].upper(), "stream": body.get("live", False)}
    request["additional_information"] = {"asked_as": slotwise.current_request().id}
    if "tenant" in body:
        request["adapters"] = body["tenant"]
    return request


@slotwise.on_reply
def write(record):
    request = slotwise.current_request()
    information = request.additional_information
    if information.get("angry"):
        raise ValueError("no")
    if record.get("token", {}).get("text") == "-":
        return None
    seen = {
        name: [str(value.dtype), value.tolist()] if hasattr(value, "dtype") else value
        for name, value in information.items()
    }
    return {"record": record, "id": request.id, "adapter": request.adapter, "information": seen}
"""

ADAPTER_HOOK = """
import slotwise
from beside import LABEL


@slotwise.on_reply
def write(record):
    return {LABEL: record, "adapter": slotwise.current_request().adapter}
"""
BESIDE = 'LABEL = "own"\n'

ROLLING_FORMATTERS = """
import json

import slotwise
from djl_python import Input
from djl_python.encode_decode import decode
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import output_formatter
from djl_python.request_io import TextGenerationOutput, TextInput


@input_formatter
def read(item: Input, **kwargs):
    body = decode(item, item.get_property("Content-Type"))
    request = TextInput()
    request.input_text = body["question"]
    request.parameters = {"stream": body.get("live", False), **body.get("parameters", {})}
    request.adapters = kwargs["adapter_registry"].get(body.get("tenant"))
    return request


@output_formatter
def write(output: TextGenerationOutput):
    sequence = output.sequences[output.best_sequence_index]
    token, index, first, last = sequence.get_next_token()
    if output.input.parameters.get("mood") == "angry":
        raise ValueError("no")
    if output.input.parameters["stream"]:
        return json.dumps([token.id, token.text, token.log_prob, index, first, last]) + "\\n"
    if not output.finished:
        return ""
    text = "".join(token.text for token in sequence.tokens)
    asked = output.input.input_text
    return json.dumps([asked, text, sequence.finish_reason, slotwise.current_request().id])
"""

ASYNC_FORMATTERS = """
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import output_formatter


@input_formatter
def read(payload: dict, tokenizer=None, **kwargs):
    if "question" in payload:
        payload["inputs"] = f"{payload.pop('question').upper()}{len(tokenizer.encode('ab'))}"
    return payload


@output_formatter
def write(response):
    if isinstance(response, str):
        return response.strip().removeprefix("data: ")
    choice = response.choices[0]
    said = choice.text if hasattr(choice, "text") else choice.message.content
    if said == "angry":
        raise ValueError("no")
    return {"said": said, "response": response.model_dump()}
"""

ADAPTER_FORMATTER = """
from djl_python.output_formatter import output_formatter


@output_formatter
def write(response):
    return {"tenant_said": response.choices[0].text}
"""

NAMED_FORMATTER = """
def shout(response):
    return {"shouted": response.choices[0].text.upper()}
"""

PACKAGED = {
    "serving.properties": """engine=Python
option.entryPoint=djl_python.huggingface
option.rolling_batch=torch
option.dtype=fp32
option.enable_lora=true
""",
    "prompts.py": 'TEMPLATE = "Q: {}"\n',
    "model.py": """import slotwise
from prompts import TEMPLATE


@slotwise.on_request
def read(body):
    parameters = {"max_new_tokens": 8, "details": True}
    parameters["additional_information"] = {"avoid": body.get("avoid", [])}
    return {"inputs": TEMPLATE.format(body["question"]), "parameters": parameters}


@slotwise.logits_processor
def avoid(generated_ids, logits):
    logits[slotwise.current_request().additional_information["avoid"]] = float("-inf")
    return logits


@slotwise.on_reply
def write(record):
    ids = [token["id"] for token in record["details"]["tokens"]]
    return {"ids": ids, "adapter": slotwise.current_request().adapter}
""",
}
