"""`slotwise adapters merge`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from slotwise.adapters.files import CONFIG, BadAdapterError, read_config
from slotwise.adapters.mergeable import check_mergeable
from slotwise.common.errors import LoadError
from slotwise.merging.job import Job, MergeError
from slotwise.merging.process import merge_into
from slotwise.settings.model import Settings


class Dtype(str, enum.Enum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def _fetch(adapter: str) -> Path:
    from slotwise.engines.download import download_model, hub_adapter

    if adapter.startswith("s3://"):
        return download_model(adapter)
    if Path(adapter).is_dir():
        return Path(adapter)
    if not Path(adapter).exists() and (folder := hub_adapter(Settings(model_id=adapter))):
        return folder
    raise LoadError(f"{adapter} is neither a folder nor an adapter on the hub")


def _base_of(folder: Path, given: str | None) -> Settings:
    config = read_config(folder)
    if given and given.startswith(("/", ".")) and not Path(given).is_dir():
        raise BadAdapterError(f"--base {given} is not a folder")
    if given:
        return Settings(model_id=given)
    named = config.get("base_model_name_or_path")
    if not named or not isinstance(named, str):
        raise BadAdapterError(f"its {CONFIG} does not name its base; give --base")
    if Path(named).is_absolute() and not Path(named).is_dir():
        raise BadAdapterError(f"its base {named} is not on this machine; give --base")
    return Settings(model_id=named, revision=config.get("revision"))


def merge(
    adapter: Annotated[str, typer.Argument(help="A PEFT folder, an s3:// prefix or a hub id.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder that does not exist.")],
    base: Annotated[
        str | None, typer.Option(help="A folder or a hub id, in place of the adapter's own base.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="Of the result. auto is the base's.")] = Dtype.AUTO,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with the base.")
    ] = False,
) -> None:
    """Merge an adapter into its base with peft, and save a model that needs neither."""
    folder = _fetch(adapter)
    try:
        settings = _base_of(folder, base)
        check_mergeable(folder, settings)
        job = Job(str(folder), settings.model, settings.revision, dtype.value, trust_remote_code)
        comparison = merge_into(output, job, lambda step: typer.echo(f"{step}...", err=True))
    except (BadAdapterError, MergeError, OSError) as error:
        raise LoadError(f"{adapter} was not merged: {error}") from None
    typer.echo(f"Merged into {output}; {comparison}.")
