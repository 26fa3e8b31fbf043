"""The files beside a merged model's weights. Each is the adapter's own, or else the base's."""

import json
import shutil
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download

from slotwise.adapters.files import NeedsMergeError, read_chat_template, read_json
from slotwise.adapters.own_tokens import added_tokens, check_vocabulary, special_tokens
from slotwise.common.errors import show
from slotwise.merging.job import PROCESSOR_FILES, SENTENCE_FILES, VOCABULARY_FILES, Job, MergeError

_GENERATION = "generation_config.json"


def _has_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _as_list(ids: Any) -> list[Any]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


class TextFiles:
    def __init__(self, job: Job, config: Any) -> None:
        self._job, self._adapter = job, Path(job.adapter)
        self._source = {"revision": job.revision, "trust_remote_code": job.trust_remote_code}
        self._base_architectures = list(config.architectures or ())
        self._base_tokenizer = transformers.AutoTokenizer.from_pretrained(job.base, **self._source)
        self._template = read_chat_template(self._adapter)
        if isinstance(self._template, list):
            self._template = {one["name"]: one["template"] for one in self._template}
        self.tokenizer = self._own_tokenizer(config)

    def _own_tokenizer(self, config: Any) -> Any:
        if _has_any(self._adapter, VOCABULARY_FILES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._adapter, config=config, trust_remote_code=self._job.trust_remote_code
            )
        else:
            tokenizer = self._extended_tokenizer()
        if self._template and not isinstance(tokenizer.chat_template, dict):
            tokenizer.chat_template = self._template
        tokenizer.chat_template = tokenizer.chat_template or self._base_tokenizer.chat_template
        return tokenizer

    def _extended_tokenizer(self) -> Any:
        """The adapter has no vocabulary, but its small files may add tokens to the base's."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._job.base, **self._source)
        tokenizer.chat_template = self._template
        known = tokenizer.get_vocab()
        by_id = sorted(added_tokens(self._adapter), key=lambda token: token[1])
        tokenizer.add_tokens([text for text, _ in by_id if text not in known])
        tokenizer.add_special_tokens(special_tokens(self._adapter))
        try:
            check_vocabulary(self._adapter, tokenizer)
        except NeedsMergeError as error:
            raise MergeError(f"{error.reason}; save the whole tokenizer beside it") from None
        return tokenizer

    def new_ids(self) -> list[int]:
        """List the added tokens, except one that only pads. It is in no prompt and no reply."""
        added = self.tokenizer.get_vocab().items() - self._base_tokenizer.get_vocab().items()
        padding = {self.tokenizer.pad_token} - {self.tokenizer.eos_token}
        return sorted(token_id for text, token_id in added if text not in padding)

    def _base_files(self, *patterns: str) -> Path:
        job = self._job
        if Path(job.base).is_dir():
            return Path(job.base)
        wanted = ["config.json", *patterns]
        return Path(snapshot_download(job.base, revision=job.revision, allow_patterns=wanted))

    def _save_generation_config(self, config: Any, folder: Path) -> None:
        """As for a plain LoRA, the adapter's end tokens are added to the base's."""
        of_base = read_json(self._base_files(_GENERATION), _GENERATION)
        of_base = of_base or transformers.GenerationConfig.from_model_config(config).to_diff_dict()
        own = read_json(self._adapter, _GENERATION)
        ends = [*_as_list(own.get("eos_token_id")), *_as_list(self.tokenizer.eos_token_id)]
        for end in ends:
            if type(end) is not int or not 0 <= end < config.get_text_config().vocab_size:
                raise MergeError(f"its eos_token_id {show(end)} is not a token of the model")
        old, new = self._base_tokenizer, self.tokenizer
        for end in [*_as_list(of_base.get("eos_token_id")), *_as_list(old.eos_token_id)]:
            if old.convert_ids_to_tokens(end) == new.convert_ids_to_tokens(end):
                ends.append(end)
        content = {**(own or of_base), "eos_token_id": list(dict.fromkeys(ends)) or None}
        content.pop("_from_model_config", None)  # with it, transformers prefers config.json
        (folder / _GENERATION).write_text(json.dumps(content, indent=2))

    def _save_processor(self, folder: Path) -> None:
        if not _has_any(self._base_files(*PROCESSOR_FILES), PROCESSOR_FILES):
            return
        is_own = _has_any(self._adapter, PROCESSOR_FILES) and _has_any(
            self._adapter, VOCABULARY_FILES
        )
        source = self._adapter if is_own else self._job.base
        processor = transformers.AutoProcessor.from_pretrained(source, **self._source)
        if hasattr(processor, "tokenizer"):
            processor.tokenizer = self.tokenizer
            processor.chat_template = self._template or processor.chat_template
        processor.save_pretrained(folder)

    def _copy_sentence_files(self, model: Any, folder: Path) -> None:
        source, name = self._adapter, type(model).__name__
        if not (source / "modules.json").is_file():
            if name.endswith("ForSequenceClassification") and name not in self._base_architectures:
                return  # the base's modules are those of an embedder
            source = self._base_files(*SENTENCE_FILES)
        if not (source / "modules.json").is_file():
            return
        for pattern in SENTENCE_FILES:
            for file in filter(Path.is_file, source.glob(pattern)):
                target = folder / file.relative_to(source)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)

    def save(self, model: Any, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        self._save_processor(folder)
        self._copy_sentence_files(model, folder)
        if model.can_generate():
            self._save_generation_config(model.config, folder)
