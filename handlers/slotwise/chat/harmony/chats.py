"""Prepares a chat for GPT-OSS: its prompt, its parser, its stop tokens and its constraint."""

import functools
import re

from slotwise.chat.forced_calls import ForcedCallParser, call_constraint
from slotwise.chat.harmony.parser import ANSWER_HEADER, MARKERS, HarmonyParser, Part
from slotwise.common.errors import RequestError
from slotwise.common.logs import log
from slotwise.protocol.chat import Conversation
from slotwise.protocol.engine import EngineInfo, LateConstraint, RenderedChat
from slotwise.protocol.jobs import Constraint

VARIABLES = frozenset({"model_identity"})  # of chat_template_kwargs, beside the reasoning's
_END, _ANALYSIS = "<|end|>", "<|channel|>analysis<|message|>"
THOUGHT_HEADER = "<|start|>assistant" + _ANALYSIS
_ANY_HEADER = re.compile(r"<\|message\|>\Z")
_FINAL_HEADER = re.compile(r"<\|channel\|>\s*final[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>\Z")


def is_harmony(info: EngineInfo) -> bool:
    return info.model_config.get("model_type") == "gpt_oss"


class HarmonyChats:
    def __init__(self) -> None:
        self._refusal = ""
        try:
            from slotwise.chat.harmony.prompt import HarmonyPrompts

            self._prompts = HarmonyPrompts()
        except (ImportError, RuntimeError) as error:  # an older release downloads its vocabulary
            self._refusal = f"GPT-OSS chats need the package oss-harmony ({error})"
            log.warning("%s; only raw prompts will be served", self._refusal)
        else:
            self._ids = {marker: self._prompts.markup(marker)[0] for marker in MARKERS}
            self._markers = {token: marker for marker, token in self._ids.items()}

    def _check_library(self) -> None:
        if self._refusal:
            raise RequestError(self._refusal, param="messages")

    def render(self, chat: Conversation) -> RenderedChat:
        self._check_library()
        return RenderedChat(self._prompts.render(chat))

    def add_parser(
        self, chat: Conversation, constraint: Constraint | None, rendered: RenderedChat
    ) -> None:
        self._check_library()
        rendered.stop_token_ids = frozenset((self._ids["<|call|>"], self._ids["<|return|>"]))
        rendered.hints["reasoning_ended"] = True  # so that vLLM applies a constraint at once
        # After reasoning that is cut short, a model with tools may still choose one.
        rendered.reasoning_end = _END if chat.may_call or constraint else _END + ANSWER_HEADER
        if chat.must_call:
            constraint = call_constraint(chat)
        part: Part = "header"
        if chat.continue_final_message:
            part, rendered.constraint = "text", constraint
        elif constraint and chat.may_call and not chat.must_call:
            rendered.late_constraint = LateConstraint(constraint, _FINAL_HEADER)
        elif constraint:
            part = "reasoning"
            start = "" if chat.add_generation_prompt else "<|start|>assistant"
            rendered.token_ids += self._prompts.markup(start + _ANALYSIS)
            opening = self._opening(chat.named_tool)
            rendered.late_constraint = LateConstraint(constraint, _ANY_HEADER, opening)
        tools = {tool.name for tool in chat.tools} if chat.may_call else set()
        new = functools.partial(HarmonyParser, self._markers, tools, part, constraint is not None)
        rendered.new_parser, rendered.finds_calls = new, True
        if chat.must_call and (chat.continue_final_message or not chat.named_tool):
            named = chat.named_tool
            rendered.new_parser = lambda: ForcedCallParser(named, new())

    def _opening(self, tool: str | None) -> list[int]:
        """Return the header of the answer, or of a call to this tool."""
        markup = self._prompts.markup
        if tool is None:
            return markup(ANSWER_HEADER)
        address = self._prompts.text(f"commentary to=functions.{tool} ")
        start, end = markup("<|start|>assistant<|channel|>"), markup("<|constrain|>json<|message|>")
        return start + address + end
