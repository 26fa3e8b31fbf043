"""Puts a text or a pair into an embedder's or a reranker's chat template."""

from collections import abc
from typing import Any

from slotwise.common.errors import LoadError, RequestError, describe
from slotwise.engines.sentence.files import SentenceFiles
from slotwise.settings.model import Settings

# sentence-transformers sends content as a list of parts if the template's source has one of these,
# except to the model types below.
_SIGNS_OF_PARTS = ("content[0]", "message.content[", ".type", "'type'", '"type"')
_NEVER_PARTS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")
_ROLES = {1: ["user"], 2: ["query", "document"]}  # by the number of texts


class Template:
    def __init__(
        self, tokenizer: Any, source: str, takes_parts: bool, add_generation_prompt: bool
    ) -> None:
        self.source = source
        self._tokenizer, self._takes_parts = tokenizer, takes_parts
        self._add_generation_prompt = add_generation_prompt
        # Why it cannot carry one text, and why not two. None where it can.
        self.faults = {count: self._fault(count) for count in _ROLES}

    def _render(self, texts: abc.Sequence[str], prompt: str = "", task: str | None = None) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += zip(_ROLES[len(texts)], texts, strict=True)
        messages = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}] if self._takes_parts else text,
            }
            for role, text in turns
        ]
        rendered: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=self.source,
            tokenize=False,
            add_generation_prompt=self._add_generation_prompt,
            **({"task": task} if task else {}),
        )
        return rendered

    def _fault(self, count: int) -> str | None:
        """A template that was written for chats usually skips the roles that it does not know."""
        texts = ["one"] * count
        try:
            for index, role in enumerate(_ROLES[count]):
                changed = [*texts[:index], "two", *texts[index + 1 :]]
                if self._render(changed) == self._render(texts):
                    return f"the chat template leaves out a message with the role {role}"
        except Exception as error:
            roles = " and ".join(_ROLES[count])
            return f"the chat template fails on the role {roles} ({describe(error)})"
        return None

    def __call__(self, texts: abc.Sequence[str], prompt: str, task: str | None) -> str:
        if fault := self.faults[len(texts)]:
            raise RequestError(f"prompt is refused: {fault}", param="prompt")
        try:
            return self._render(texts, prompt, task)
        except Exception as error:
            refusal = RequestError(
                f"prompt is refused by the chat template: {error}", 400, "prompt"
            )
            # The template's reason may quote the caller's text.
            refusal.logged = f"prompt is refused by the chat template ({type(error).__name__})"
            raise refusal from None


def _takes_parts(settings: Settings, files: SentenceFiles, source: str, model_type: str) -> bool:
    if settings.chat_template_content_format != "auto":
        return settings.chat_template_content_format == "openai"
    if files.message and files.message.format != "auto" and not settings.chat_template:
        return files.message.format == "structured"
    return model_type not in _NEVER_PARTS and any(sign in source for sign in _SIGNS_OF_PARTS)


def choose_template(
    settings: Settings, files: SentenceFiles, tokenizer: Any, model_type: str
) -> Template | None:
    """Return the template that every text goes through, if there is one.

    A model without the library's files has often only inherited its template from a chat model.
    CrossEncoder uses it all the same. LMI's embeddings and transformers' classifiers do not.
    """
    source = settings.read_chat_template()
    is_implied = settings.task == "rerank" and not files.exist and tokenizer.chat_template
    if not (source or files.message or is_implied):
        return None
    try:
        source = source or str(tokenizer.get_chat_template())
    except ValueError:
        raise LoadError(
            "the model needs a chat template, but its tokenizer has no default one; "
            "set option.chat_template"
        ) from None
    arguments = files.transformer.processing_kwargs
    template = Template(
        tokenizer,
        source,
        _takes_parts(settings, files, source, model_type),
        bool(arguments and arguments.chat_template.add_generation_prompt),
    )
    counts = {"embed": [1], "rerank": [2]}.get(settings.task, [1, 2])
    if all(template.faults[count] for count in counts):
        fault = template.faults[counts[0]]
        raise LoadError(f"{fault}; set option.chat_template to one that writes it")
    return template
