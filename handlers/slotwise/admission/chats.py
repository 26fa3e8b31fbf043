"""Turns a conversation into a prompt, and chooses how its tool calls and reasoning are read."""

from slotwise.common.errors import RequestError
from slotwise.protocol.engine import EngineInfo, RenderedChat
from slotwise.protocol.jobs import Constraint, Conversation
from slotwise.settings.model import Settings
from slotwise.text.forced_calls import ForcedCallParser, call_constraint
from slotwise.text.response_templates import ResponseTemplate
from slotwise.text.template_probe import TemplateProbe
from slotwise.text.templates import TemplateRenderer
from slotwise.text.vocabulary import Vocabulary

_OR_FORCE = "or name a tool in tool_choice, or require one"


class ChatPreparer:
    def __init__(self, info: EngineInfo, settings: Settings, vocabulary: Vocabulary) -> None:
        template = settings.read_chat_template()
        self._render = info.render_chat or TemplateRenderer(
            info.tokenizer, vocabulary, template, settings.chat_template_content_format
        )
        source = template or getattr(info.tokenizer, "chat_template", None) or ""
        self._probe = TemplateProbe(self._render, vocabulary, str(source))
        self._add_vllm_parser = info.add_parser
        self._response_template = ResponseTemplate(settings, info.tokenizer, vocabulary)
        self._allows_auto = settings.enable_auto_tool_choice

    def render(self, chat: Conversation, constraint: Constraint | None) -> RenderedChat:
        return self._render(self._probe.printable(chat), constraint)

    def add_parser(self, chat: Conversation, rendered: RenderedChat) -> None:
        """vLLM's renderer may have added a parser already. This does whatever it has left."""
        chooses = chat.may_call and not chat.must_call
        if chooses and not self._allows_auto:
            message = "tool_choice auto needs option.enable_auto_tool_choice=true"
            raise RequestError(message, param="tool_choice")
        if rendered.finds_calls:
            return
        if chat.must_call:
            return _force_call(chat, rendered)
        if rendered.constraint and chooses:
            raise RequestError(
                f"{rendered.constraint.source} would keep the model from choosing a tool; that "
                f"needs the vllm engine with option.tool_call_parser; {_OR_FORCE}",
                param=rendered.constraint.source,
            )
        # Only vLLM can hold a constraint back while the model reasons.
        if rendered.constraint is None:
            if self._add_vllm_parser:
                self._add_vllm_parser(chat, rendered)
            if rendered.new_parser is None or (chooses and not rendered.finds_calls):
                self._response_template.add_parser(chat, rendered)
        if chooses and not rendered.finds_calls:
            raise RequestError(
                "tools that the model may choose need option.tool_call_parser, with vLLM "
                f"installed, or option.response_template; {_OR_FORCE}",
                param="tools",
            )


def _force_call(chat: Conversation, rendered: RenderedChat) -> None:
    """The reply has no text, so a constraint on its text has nothing to apply to."""
    reasoning = rendered.new_parser
    rendered.constraint = call_constraint(chat)
    rendered.new_parser = lambda: ForcedCallParser(
        chat.named_tool, reasoning() if reasoning else None
    )
