"""LMI's formula. LMCache itself needs a GPU, so it is never started here."""

import os
import types
from unittest import mock

from slotwise.engines.vllm import lmcache
from slotwise.settings.model import Settings

GIB = 1 << 30


def test_each_rank_gets_what_the_model_leaves(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(15 * GIB)  # sparse
    (tmp_path / "training_args.bin").write_bytes(b"x")
    with (
        mock.patch.dict(os.environ),
        mock.patch("importlib.util.find_spec"),
        mock.patch("psutil.virtual_memory", lambda: types.SimpleNamespace(available=101 * GIB)),
        mock.patch("shutil.disk_usage", lambda _: types.SimpleNamespace(total=1000 * GIB)),
    ):
        arguments = lmcache.prepare(Settings(model_dir=tmp_path, lmcache_auto_config=True), ranks=2)
        sizes = [os.environ[f"LMCACHE_MAX_LOCAL_{kind}_SIZE"] for kind in ("CPU", "DISK")]
    assert sizes == ["35", "400"]
    assert "LMCacheConnectorV1" in arguments["kv_transfer_config"]
