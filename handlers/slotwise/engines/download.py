"""Fetches what the engines cannot fetch for themselves: a model in S3, or an adapter on the hub."""

import atexit
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slotwise.adapters import copies
from slotwise.common import s3
from slotwise.common.errors import LoadError
from slotwise.common.s3 import S3Error, S3Object
from slotwise.merging.at_load import merge_if_needed
from slotwise.merging.job import ADAPTER_FILES
from slotwise.settings import peft
from slotwise.settings.model import Settings

_MOST_FILES = 10_000


def fetch_model(settings: Settings, owner: int | None = None) -> Settings:
    """Return the settings for the fetched files, with an adapter merged if it has to be.

    Under DJL, Java has already fetched from S3. A merged model lasts as long as the process
    `owner`, which by default is this one.
    """
    copies.sweep()
    if settings.model.startswith("s3://"):
        folder = download_model(settings.model)
        settings = peft.serve_on_its_base(settings.changed(model_id=str(folder)), folder)
    elif not Path(settings.model).exists() and (adapter := hub_adapter(settings)):
        settings = peft.serve_on_its_base(settings, adapter)
    return merge_if_needed(settings, owner or os.getpid())


def hub_adapter(settings: Settings) -> Path | None:
    from huggingface_hub import hf_hub_download, snapshot_download

    def has(name: str) -> bool:
        try:
            hf_hub_download(settings.model, name, revision=settings.revision)
        except Exception:  # the engine reports a model that cannot be reached
            return False
        return True

    if not peft.is_adapter(has):
        return None
    return Path(
        snapshot_download(settings.model, revision=settings.revision, allow_patterns=ADAPTER_FILES)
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
