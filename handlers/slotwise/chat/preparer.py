"""Turns a conversation into a prompt, and chooses how its tool calls and reasoning are read."""

from dataclasses import replace

from slotwise.chat import rewrites
from slotwise.chat.control_tokens import WORD_JOINER, ControlTokens
from slotwise.chat.encoder import ChatEncoder
from slotwise.chat.forced_calls import ForcedCallParser, call_constraint
from slotwise.chat.harmony.chats import VARIABLES, HarmonyChats, is_harmony
from slotwise.chat.printer import TemplatePrinter, words_in
from slotwise.chat.probe import TemplateProbe
from slotwise.chat.response_templates import ResponseTemplate
from slotwise.chat.results import results_beside_calls
from slotwise.common import limits, logs
from slotwise.common.context import CURRENT
from slotwise.common.errors import RequestError, show
from slotwise.common.turns import give_way
from slotwise.protocol.chat import Conversation, Role
from slotwise.protocol.engine import Engine, RenderedChat
from slotwise.protocol.jobs import Constraint
from slotwise.settings.model import Settings
from slotwise.text.vocabulary import Vocabulary

_OR_FORCE = "or name a tool in tool_choice, or require one"
# Clients send these to every model, and vLLM's reasoning parsers read them too.
_ALWAYS_KNOWN = frozenset({"enable_thinking", "thinking", "reasoning_effort"})


def _cache_owner() -> str:
    """Name whose cache of tokens applies. A named tenant never shares one with an adapter."""
    context = CURRENT.get(None)
    if context is None:
        return ""
    if context.tenant:
        return f"tenant {context.tenant}"
    return f"adapter {context.alias or context.adapter or ''}"


class ChatPreparer:
    def __init__(self, engine: Engine, settings: Settings, vocabulary: Vocabulary) -> None:
        self._engine, self._settings, self._vocabulary = engine, settings, vocabulary
        self._info = info = engine.info
        self._printer = TemplatePrinter(
            info.tokenizer,
            settings.read_chat_template(),
            info.chat_template,
            settings.chat_template_content_format,
        )
        self._control_tokens = ControlTokens(info.tokenizer)
        self._encoder = ChatEncoder(vocabulary)
        self._harmony = HarmonyChats() if is_harmony(info) else None
        self._probe = TemplateProbe(self._print)
        self._response_template = ResponseTemplate(
            settings, info.tokenizer, vocabulary, info.response_template
        )

    def close(self) -> None:
        self._printer.close()

    def _engine_renders(self, chat: Conversation) -> bool:
        return bool(chat.media) or (self._info.renders_every_chat and not chat.template)

    def _render(self, chat: Conversation, mend: bool = False) -> RenderedChat:
        if self._engine.render_chat and self._engine_renders(chat):
            return self._engine.render_chat(chat, self._printer)
        # The template has already written the start token.
        text = self._printer(chat)
        ids = self._encoder.encode(text, _cache_owner(), chat.add_special_tokens, mend)
        return RenderedChat(ids)

    def _print(self, chat: Conversation) -> str:
        if self._engine_renders(chat):
            return self._vocabulary.decode(self._render(chat).token_ids, skip_special=False)
        return self._printer(chat)

    def _check_keys(self, chat: Conversation, words: frozenset[str]) -> None:
        """Refuse a variable or a message's key that the template would pass over."""
        unread = [
            f"chat_template_kwargs has the key {show(name)}"
            for name in chat.template_kwargs
            if name not in words and name not in _ALWAYS_KNOWN
        ]
        for index, message in enumerate(chat.messages):
            keys = (key for key in message.extra if key not in words)
            unread += [f"messages[{index}] has the key {show(key)}" for key in keys]
        if unread:
            problem = f"{unread[0]}, which the chat template does not read"
            if self._settings.unknown_parameters != "warn":
                raise RequestError(problem, param=unread[0].partition(" ")[0])
            logs.about_request(f"ignored: {problem}")

    def render(self, chat: Conversation) -> RenderedChat:
        if sum(len(message.calls) for message in chat.messages) > limits.MESSAGES:
            raise RequestError(f"messages has over {limits.MESSAGES} tool calls", param="messages")
        has_template = self._settings.chat_template or (chat.template and chat.template.source)
        if self._harmony and not has_template:
            self._check_keys(chat, VARIABLES)
            return self._harmony.render(replace(chat, messages=results_beside_calls(chat.messages)))
        is_code = self._info.renders_every_chat and not chat.template
        source = "" if is_code else self._printer.source(chat)
        if source:
            self._check_keys(chat, words_in(source))
        chat = replace(chat, messages=results_beside_calls(chat.messages))
        has_developer = any(message.role == Role.DEVELOPER for message in chat.messages)
        if has_developer and not ("'developer'" in source or '"developer"' in source):
            chat = rewrites.developer_as_system(chat)
        if rewrites.END_OF_THINKING in source:
            chat = rewrites.reasoning_markers_as_text(chat)
        mark = WORD_JOINER if self._engine_renders(chat) else self._encoder.mark
        chat, has_breaks = self._control_tokens.broken_in(self._probe.printable(chat), mark)
        give_way()
        return self._render(chat, has_breaks)

    def encode_text(self, text: str) -> list[int]:
        """Tokenise a text in which a control token is only its characters."""
        text, has_breaks = self._control_tokens.broken_text(text, self._encoder.mark)
        return self._encoder.encode(text, _cache_owner(), False, has_breaks)

    def add_parser(
        self, chat: Conversation, constraint: Constraint | None, rendered: RenderedChat
    ) -> None:
        """Set how the reply is constrained and read."""
        info, chooses = self._info, chat.may_call and not chat.must_call
        if chooses and not self._settings.enable_auto_tool_choice:
            message = "tool_choice auto needs option.enable_auto_tool_choice=true"
            raise RequestError(message, param="tool_choice")
        if self._harmony:
            return self._harmony.add_parser(chat, constraint, rendered)
        rendered.constraint = constraint
        is_constrained = constraint is not None or chat.must_call
        if self._engine.add_parser and (info.defers_constraints or not is_constrained):
            self._engine.add_parser(chat, rendered)
        if rendered.finds_calls:
            return
        if chat.must_call:
            return _force_call(chat, rendered)
        if constraint and chooses:
            raise RequestError(
                f"{constraint.source} would keep the model from choosing a tool; that "
                f"needs the vllm engine with option.tool_call_parser; {_OR_FORCE}",
                param=constraint.source,
            )
        if constraint is None and (rendered.new_parser is None or chooses):
            self._response_template.add_parser(chat, rendered)
        if chooses and not rendered.finds_calls:
            raise RequestError(
                "no format of tool calls was found for this model, so tools that it may choose "
                "need option.tool_call_parser, with vLLM "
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
