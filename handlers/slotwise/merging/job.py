"""What a merge is given, and what it reports."""

from dataclasses import dataclass

from slotwise.adapters.files import TEMPLATE_FILES, TOKEN_FILES

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# What sentence-transformers saves beside a model. The last pattern is for its modules' folders.
SENTENCE_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]*_*/*",
)
# Every file of an adapter's folder that serving or merging reads.
ADAPTER_FILES = [
    *("adapter_*", "config.json", "merges.txt", "additional_chat_templates/*"),
    *("video_preprocessor_config.json", *PROCESSOR_FILES),
    *TEMPLATE_FILES,
    *TOKEN_FILES,
    *VOCABULARY_FILES,
    *SENTENCE_FILES,
]


@dataclass(frozen=True)
class Job:
    adapter: str  # a folder
    base: str  # a folder or a hub id
    revision: str | None
    dtype: str
    trust_remote_code: bool


@dataclass(frozen=True)
class Comparison:
    """How the saved model's outputs differ from those of peft before the merge."""

    outputs: str  # "logits", or "hidden states" for a model that has no head
    tokens: int
    largest_difference: float
    relative_difference: float  # the norm of the differences over the norm of peft's outputs

    def __str__(self) -> str:
        return (
            f"on {self.tokens} tokens, its {self.outputs} differ from unmerged peft's by at most "
            f"{self.largest_difference:.2g}, and by {self.relative_difference:.2g} of their norm"
        )


class MergeError(Exception):
    """The message says why, and calls the adapter "it"."""
