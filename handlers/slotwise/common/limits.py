"""Fixed limits on one request. Each is far above real use and is checked before tokenising."""

NESTING = 64
JSON_VALUES = 1_200_000  # the parser keeps the GIL for about 0.1 s for each million
JSON_CONTAINERS = 1 << 18
JSON_KEYS = 1 << 18
FIELDS = 1024  # of the body, and of its `parameters`
SHOWN_TOKENS = 1 << 16  # at /detokenize, unless the context is longer
PROMPTS = 256
POOLED_PROMPTS = 2048  # as OpenAI allows
LINES = 1 << 18
LINES_REPLY_BYTES = 1 << 28
SEQUENCES_PER_PROMPT = 128
SEQUENCES = 1024
STOP_STRINGS = 64
STOP_STRING_LENGTH = 1024
LIST_OPTION_ITEMS = 1024
MESSAGES = 10_000
TRUNCATED_CHAT_BYTES = 1 << 23  # a chat is tokenised whole before it is truncated
ID_LENGTH = 256
# Over all the sequences of a request. A logprob counts once for its token and for each alternative.
PROMPT_LOGPROBS = 1 << 20
OUTPUT_LOGPROBS = 1 << 21
OUTPUT_TOKENS = 1 << 22
UNSENT_BYTES = 16 << 20
JSON_AS_TEXT = 1 << 18
# An engine repeats some work for each sequence, so these bound a size times the sequences.
BAD_WORD_CHARACTERS = 1 << 18
CONSTRAINT_BYTES = 1 << 21
PROMPT_BYTES = 1 << 28
