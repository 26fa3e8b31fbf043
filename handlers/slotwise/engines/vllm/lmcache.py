"""Sets LMCache up, from the operator's file or by LMI's formula."""

import importlib.util
import json
import os
import shutil
import tempfile
from pathlib import Path

from slotwise.common.errors import LoadError
from slotwise.common.logs import log
from slotwise.common.types import Json
from slotwise.settings.model import Settings

_CONNECTOR = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}


def _model_bytes(settings: Settings) -> int:
    if Path(settings.model).is_dir():
        sizes = {str(f): f.stat().st_size for f in Path(settings.model).iterdir() if f.is_file()}
    else:
        from huggingface_hub import model_info

        listed = model_info(settings.model, revision=settings.revision, files_metadata=True)
        sizes = {file.rfilename: file.size or 0 for file in listed.siblings or ()}
    for suffix in (".safetensors", ".bin"):
        if total := sum(size for name, size in sizes.items() if name.endswith(suffix)):
            return total
    raise LoadError("option.lmcache_auto_config needs a model with .safetensors or .bin files")


def gibibytes_a_rank(resource: int, model: int, ranks: int) -> int:
    """Leave twice the model's size, or a fifth of the resource if that is more."""
    return int(max(0, resource - max(2 * model, resource / 5)) / ranks) >> 30


def _configure(settings: Settings, ranks: int) -> None:
    import psutil

    if importlib.util.find_spec("lmcache") is None:
        raise LoadError("option.lmcache_auto_config needs the package lmcache")
    model, folder = _model_bytes(settings), Path(tempfile.gettempdir())
    memory = gibibytes_a_rank(psutil.virtual_memory().available, model, ranks)
    disk = gibibytes_a_rank(shutil.disk_usage(folder).total, model, ranks)
    os.environ.update(
        LMCACHE_MAX_LOCAL_CPU_SIZE=str(memory),
        LMCACHE_MAX_LOCAL_DISK_SIZE=str(disk),
        LMCACHE_LOCAL_DISK=(folder / "lmcache").as_uri(),
        LMCACHE_ENABLE_LAZY_MEMORY_ALLOCATOR="true",
        LMCACHE_EXTRA_CONFIG=json.dumps({"use_odirect": True}),
        PYTHONHASHSEED="0",
    )
    log.info("LMCache gets %d GiB of memory and %d GiB of disk for each rank", memory, disk)


def prepare(settings: Settings, ranks: int) -> Json:
    """Set LMCache's variables, and return the engine arguments that go with them."""
    if settings.lmcache_auto_config:
        _configure(settings, ranks)
        return {"kv_transfer_config": json.dumps(_CONNECTOR)}
    if settings.lmcache_config_file:
        file = settings.model_dir / settings.lmcache_config_file
        os.environ["LMCACHE_CONFIG_FILE"] = str(file)
        if "kv_transfer_config" not in settings.engine_args:
            log.warning(
                "option.lmcache_config_file has no effect without option.kv_transfer_config"
            )
    return {}
