"""BFCL's cases, handlers and checker. `bfcl.py` runs this in their environment.

`sample` prints the chats. `score MODEL` reads the answers to them, and prints which are right.
"""

import json
import random
import sys
from unittest import mock

# The checker imports the handler of every vendor. Their SDKs are not used, so not installed.
for vendor in (
    "anthropic anthropic.types boto3 cohere datamodel_code_generator "
    "datamodel_code_generator.model datamodel_code_generator.parser.jsonschema google "
    "google.genai.types mistralai qwen_agent.llm writerai"
).split():
    sys.modules[vendor] = mock.MagicMock()

from bfcl_eval.constants.enums import Language, ModelStyle, ReturnFormat  # noqa: E402
from bfcl_eval.constants.type_mappings import GORILLA_TO_OPENAPI  # noqa: E402
from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker  # noqa: E402
from bfcl_eval.model_handler.api_inference import openai_completion  # noqa: E402
from bfcl_eval.model_handler.local_inference import granite_4  # noqa: E402
from bfcl_eval.model_handler.utils import convert_to_tool  # noqa: E402
from bfcl_eval.utils import load_dataset_entry, load_ground_truth_entry  # noqa: E402

SIZES = {"simple_python": 20, "multiple": 12, "parallel": 12, "parallel_multiple": 6}
HANDLERS = {
    "served": openai_completion.OpenAICompletionsHandler,
    "raw": granite_4.Granite4FCHandler,
}


def cases():
    """Draw from the shorter half of each category, since a CPU has to read the prompts."""
    for category, size in SIZES.items():
        truths = {row["id"]: row["ground_truth"] for row in load_ground_truth_entry(category)}
        entries = sorted(load_dataset_entry(category), key=lambda entry: len(json.dumps(entry)))
        for entry in random.Random(0).sample(entries[: len(entries) // 2], size):
            yield {**entry, "category": category, "truth": truths[entry["id"]]}


def chat(case):
    tools = convert_to_tool(case["function"], GORILLA_TO_OPENAPI, ModelStyle.OPENAI_COMPLETIONS)
    # That replaces the dots in names, which the checker expects Granite to keep.
    for tool, function in zip(tools, case["function"], strict=True):
        tool["function"]["name"] = function["name"]
    return {"messages": case["question"][0], "tools": tools}


def judge(case, answer, handler, model):
    try:
        calls = handler.decode_ast(answer, ReturnFormat.PYTHON, False)
    except (ValueError, KeyError, AttributeError):  # BFCL counts what it cannot decode as wrong
        return {"calls": None, "right": False}
    verdict = ast_checker(
        case["function"], calls, case["truth"], Language.PYTHON, case["category"], model
    )
    return {"calls": calls, "right": verdict["valid"]}


def sample():
    return {case["id"]: chat(case) for case in cases()}


def score(model):
    verdicts = {}
    for source, answers in json.load(sys.stdin).items():
        handler = HANDLERS[source](model, 0, model, is_fc_model=True)
        verdicts[source] = {
            case["id"]: judge(case, answers[case["id"]], handler, model) for case in cases()
        }
    return verdicts


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    json.dump({"sample": sample, "score": score}[command](*arguments), sys.stdout)
