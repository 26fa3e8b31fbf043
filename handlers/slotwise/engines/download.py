"""Fetches what the engines cannot fetch for themselves: a model in S3, or an adapter on the hub."""

import atexit
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slotwise.adapters.files import TOKEN_FILES
from slotwise.common import s3
from slotwise.common.errors import LoadError
from slotwise.common.s3 import S3Error, S3Object
from slotwise.settings import peft
from slotwise.settings.model import Settings

_MOST_FILES = 10_000


def fetch_model(settings: Settings) -> Settings:
    """Return the settings for the fetched files. Under DJL, Java has already fetched from S3."""
    if settings.model.startswith("s3://"):
        folder = download_model(settings.model)
        return peft.serve_on_its_base(settings.changed(model_id=str(folder)), folder)
    if not Path(settings.model).exists() and (adapter := _hub_adapter(settings)):
        return peft.serve_on_its_base(settings, adapter)
    return settings


def _hub_adapter(settings: Settings) -> Path | None:
    from huggingface_hub import hf_hub_download, snapshot_download

    def has(name: str) -> bool:
        try:
            hf_hub_download(settings.model, name, revision=settings.revision)
        except Exception:  # the engine reports a model that cannot be reached
            return False
        return True

    if has("config.json") or not has(peft.ADAPTER_CONFIG):
        return None
    wanted = ["adapter_*", "chat_template.*", "tokenizer_config.json", *TOKEN_FILES]
    if settings.pools:  # the tokenizer and the modules that sentence-transformers saves beside it
        wanted += ["*.json", "*.txt", "*.model", "[0-9]*_*/*"]
    return Path(
        snapshot_download(settings.model, revision=settings.revision, allow_patterns=wanted)
    )


def download_model(url: str) -> Path:
    """Return a temporary folder with everything under the prefix. It is deleted at exit."""
    bucket, prefix = s3.split(url.rstrip("/") + "/")
    folder = Path(tempfile.mkdtemp(prefix="slotwise-model-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)

    def fetch(item: S3Object) -> None:
        target = (folder / item.key.removeprefix(prefix)).resolve()
        if not target.is_relative_to(folder):
            raise LoadError(f"option.model_id has the key {item.key}, which leaves its prefix")
        target.parent.mkdir(parents=True, exist_ok=True)
        s3.download(bucket, item, target)

    try:
        listed = s3.list_objects(bucket, prefix, nested=True, most=_MOST_FILES)
        files = [item for item in listed if not item.key.endswith("/")]
        if not files:
            raise LoadError(f"option.model_id={url} has no files; name a prefix, not an archive")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fetch, files))
    except (S3Error, OSError) as error:
        raise LoadError(f"option.model_id={url} cannot be downloaded: {error}") from None
    return folder
