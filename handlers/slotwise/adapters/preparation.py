"""Takes a registration from VETTING to UNLOADED: copies its files, vets them and loads its code.

All of it runs on threads of its own, so a slow download holds up nothing but other downloads.
"""

import asyncio
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slotwise.adapters.checkpoint import Checkpoint
from slotwise.adapters.copies import Copies
from slotwise.adapters.files import CONFIG, BadAdapterError, UnavailableError
from slotwise.adapters.own_tokens import check_vocabulary, own_end_tokens, own_template
from slotwise.adapters.registration import AdapterState, Registration
from slotwise.adapters.sources import Folder, Rules, Source, open_source
from slotwise.adapters.versions import version_of
from slotwise.adapters.vetting import (
    other_base_warning,
    unused_code_warning,
    vet,
)
from slotwise.common.errors import EngineDeadError, LoadError, describe
from slotwise.common.logs import label, log
from slotwise.protocol.dialect import UserCode
from slotwise.protocol.engine import Adapter, BaseLayers, Engine
from slotwise.settings.model import Settings

DOWNLOADS, REFRESHES = 8, 4  # at once, of new adapters and of changed ones
_FIRST_ID = 1 << 20  # vLLM's own server counts from 1, and one id is one adapter to the engine


class Preparer:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        copies: Copies,
        load_code: Callable[[Path], UserCode | None],
    ) -> None:
        self._settings, self._engine = settings, engine
        self._copies, self._load_code = copies, load_code
        self._ids = itertools.count(_FIRST_ID)
        self._downloads = ThreadPoolExecutor(DOWNLOADS + REFRESHES, "slotwise-download")

    async def prepare(self, entry: Registration, source: Source | Path | None = None) -> None:
        """Raise BadAdapterError if it is unsound.

        `source` is a path if the private copy exists, and None for the entry's own files.
        """
        pool = self._downloads if entry.is_fetched else None
        try:
            await asyncio.get_running_loop().run_in_executor(pool, self._prepare, entry, source)
        except BadAdapterError:
            try:
                await self._engine.check_health()  # vetting asks the engine, which may have died
            except EngineDeadError as error:
                raise UnavailableError(error.message) from None
            raise
        entry.move_to(AdapterState.UNLOADED)

    def close(self) -> None:
        self._downloads.shutdown(wait=False, cancel_futures=True)

    def _runs_code(self, entry: Registration) -> bool:
        if self._settings.peft_folder:
            return False  # a model.py there is the model's own
        allowed = self._settings.adapter_code
        return allowed == "all" or (allowed == "local" and not entry.is_fetched)

    def _copy(self, entry: Registration, source: Source, roots: Sequence[Path] | None) -> Path:
        most_bytes = self._settings.adapter_max_bytes if entry.is_fetched else math.inf
        folder = self._copies.make(source, Rules(roots, most_bytes, self._runs_code(entry)))
        try:
            version, entry.config = version_of(folder), (folder / CONFIG).read_bytes()
        except OSError as error:
            self._copies.delete(folder)
            raise UnavailableError(f"its copy cannot be read: {error.strerror}") from None
        if entry.version not in ("", version):
            self._copies.delete(folder)
            raise BadAdapterError(f"its src now has the version {version}")
        entry.version = version
        return folder

    def _copy_saved(self, entry: Registration, saved: Path) -> Path:
        """The weights that the operator was told are serving must serve, or else none."""
        try:
            return self._copy(entry, Folder(saved), None)
        except UnavailableError:
            raise
        except BadAdapterError:
            log.warning("adapter %s: its saved copy is lost, so its src is read", label(entry.name))
        try:
            return self._copy(entry, open_source(entry.src), entry.roots)
        except UnavailableError:
            raise
        except BadAdapterError as error:
            lost = f"the saved copy of its version {entry.version} is lost"
            raise BadAdapterError(f"{lost}, and {error}") from None

    def _prepare(self, entry: Registration, source: Source | Path | None) -> None:
        if isinstance(source, Path):
            folder = source
        elif entry.saved:
            folder = self._copy_saved(entry, entry.saved)
        else:
            source = source or open_source(entry.src)
            entry.fingerprint = source.version() or ""
            folder = self._copy(entry, source, entry.roots)
        # A new name and id each time, so that vLLM never reuses an old prefix cache or old weights.
        entry.adapter = Adapter(entry.name, f"slotwise-{folder.name}", next(self._ids), folder)
        try:
            entry.adapter = self._vetted(entry.adapter, is_trusted=not entry.is_fetched)
            entry.size = sum(file.stat().st_size for file in folder.iterdir())
            if self._runs_code(entry):
                entry.code = self._load_code(folder)
            elif (folder / "model.py").exists() and not self._settings.peft_folder:
                entry.warning = unused_code_warning(self._settings)
            if other_base := other_base_warning(folder, self._settings):
                entry.warning = "; ".join(filter(None, [other_base, entry.warning]))
        except UnavailableError:
            raise
        except (OSError, MemoryError) as error:
            raise UnavailableError(f"it could not be vetted: {describe(error)}") from None
        except (BadAdapterError, LoadError) as error:
            raise BadAdapterError(str(error)) from None
        except Exception as error:  # whatever an adapter's files cause fails that adapter alone
            raise BadAdapterError(f"the engine cannot load it: {error}") from None
        if entry.warning:
            log.warning("adapter %s: %s", label(entry.name), entry.warning)

    @functools.cached_property
    def _checkpoint(self) -> BaseLayers | None:
        return Checkpoint.open(self._settings.model, self._settings.revision)

    def _vetted(self, adapter: Adapter, is_trusted: bool) -> Adapter:
        """The private copy is what gets served, so that is what gets vetted."""
        folder, info = adapter.path, self._engine.info
        adapter = dataclasses.replace(
            adapter, layers=vet(folder, self._settings, self._engine.layers or self._checkpoint)
        )
        check_vocabulary(folder, info.tokenizer)
        if not info.pooling:
            adapter = dataclasses.replace(
                adapter,
                chat_template=own_template(folder, info, is_trusted),
                end_token_ids=own_end_tokens(folder, info),
            )
        self._engine.vet_adapter(adapter)
        return adapter
