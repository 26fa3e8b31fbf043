"""Fetches option.model_id from S3 for the native host. Under DJL, Java has done that already."""

import atexit
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slotwise.common import s3
from slotwise.common.errors import LoadError
from slotwise.common.s3 import S3Error, S3Object

_MOST_FILES = 10_000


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
