"""Settings that work on the native host but go wrong under DJL."""

from collections.abc import Mapping

from slotwise.settings import keys, mode, parallel
from slotwise.settings.images import MOUNT
from slotwise.settings.resolve import Resolution
from slotwise.settings.traps import ADAPTER_RACE, ENTRY_POINT, HEADLESS, MPI_EDIT, check_native_only

SPARE_SLOTS = 16


def _check_gpus(resolution: Resolution) -> None:
    """Compare the GPUs that DJL would give a worker with those that the engine would take."""
    entries, findings = resolution.entries, resolution.findings
    layout = parallel.layout_of(resolution.settings)
    if layout.headless:
        findings.warn(resolution.given["node_rank"], HEADLESS)
    for name in parallel.ray_options(resolution.settings):
        entry = resolution.given[name]
        findings.warn(entry, f"{entry}: the LMI image has no Ray; add it, or use option.nnodes")
    is_max = mode.raw(entries, "option.tensor_parallel_degree") == "max"
    if is_max and layout.pipeline > 1 and "option.pipeline_parallel_degree" in entries:
        findings.error(
            entries["option.tensor_parallel_degree"],
            "DJL reads max as every GPU for each pipeline stage, and then lacks GPUs; remove it",
        )
    if resolution.settings.engine == "torch" or layout.tensor is None or layout.on_ray:
        return
    degree = entries.get("option.tensor_parallel_degree")
    size = entries.get("option.tensor_parallel_size")
    if degree:
        granted = layout.tensor
        if "option.pipeline_parallel_degree" in entries:
            granted *= layout.pipeline
        if hidden := parallel.hidden_by_djl(layout, granted):
            findings.error(degree, hidden)
        elif layout.hosts > 1 and layout.gpus_needed(granted) < granted:
            findings.warn(
                degree,
                f"DJL looks for all {granted} GPUs on one host; write option.tensor_parallel_size "
                "and option.pipeline_parallel_size, which it does not read",
            )
    elif size and layout.on_one_host and layout.tensor * layout.tensor_groups == 1:
        findings.warn(
            size,
            f"DJL does not read {size}, so it starts one worker and any other GPU stays idle; "
            "write option.tensor_parallel_degree=1 for a worker on each",
        )


def _check_spare_slots(resolution: Resolution) -> None:
    """While every slot is taken, new requests wait in DJL's own queue, which knows no tenants."""
    settings, given = resolution.settings, resolution.given
    asked = [given[name] for name in given if name.startswith("tenant_") or name == "adapter_store"]
    most = max(settings.max_rolling_batch_size - SPARE_SLOTS, 1)
    if asked and settings.fair_scheduling and settings.max_pending_requests > most:
        resolution.findings.warn(
            asked[0],
            f"in rolling mode, fair shares need {SPARE_SLOTS} spare slots, or DJL queues requests "
            f"in the order of their arrival; set option.max_pending_requests to at most {most} and "
            "option.max_num_seqs below that, or use async mode",
        )


def _check_javas_defaults(resolution: Resolution) -> None:
    """Java picks async mode only if it finds the model's config, and that names a generator."""
    settings, given = resolution.settings, resolution.given
    if settings.mode != "async" or mode.is_true(resolution.entries, "option.async_mode"):
        return
    model = given.get("model_id")
    is_unseen = model and (model.name != "model_id" or settings.model != model.value)
    cause = model if is_unseen else given.get("hf_token")
    if settings.pools:
        cause = given["task"]
    if cause:
        resolution.findings.warn(
            cause,
            f"with this {cause.key}, DJL may not choose async mode; package the model, or set "
            "option.rolling_batch=disable and option.async_mode=true",
        )


def check_deployment(resolution: Resolution, variables: Mapping[str, str], packaged: bool) -> None:
    """Find what goes wrong only under DJL."""
    settings, decision, findings = resolution.settings, resolution.decision, resolution.findings
    entries = resolution.entries
    point = entries.get("option.entryPoint")
    if point is None:
        findings.warn(None, f"DJL will run its own handler; set option.entryPoint={ENTRY_POINT}")
    elif point.value not in (ENTRY_POINT, "model.py"):
        findings.warn(point, f"{point} is not Slotwise; set option.entryPoint={ENTRY_POINT}")
    engine = entries.get("engine")
    if engine and engine.value != "Python":
        report = findings.warn if engine.value == "MPI" else findings.error
        report(engine, f"{engine}: write engine=Python (Slotwise's is option.llm_engine)")
    mpi = decision.mpi or (not decision.rolling and mode.is_true(entries, "option.mpi_mode"))
    several = (settings.tensor_parallel_degree, settings.pipeline_parallel_degree) != (1, 1)
    if mpi and several:
        edit = MPI_EDIT if settings.engine == "trtllm" else "remove option.mpi_mode and engine=MPI"
        findings.error(
            entries.get("option.mpi_mode") or entries.get("option.rolling_batch"),
            f"DJL would start one handler for each GPU under MPI; {edit}",
        )
    elif settings.engine == "trtllm" and mode.raw(entries, "option.backend") != "pytorch":
        report = findings.error if several or decision.asynchronous else findings.warn
        report(
            entries.get("option.backend"),
            "without option.backend=pytorch, DJL's TensorRT-LLM image compiles an engine and "
            "forces option.rolling_batch=trtllm under MPI, which Slotwise refuses on several GPUs "
            f"or in async mode; {MPI_EDIT}",
        )
    check_native_only(resolution.given, findings)
    _check_gpus(resolution)
    if settings.mode == "rolling":
        _check_spare_slots(resolution)
        if mode.is_true(entries, "option.enable_lora"):
            findings.warn(entries["option.enable_lora"], ADAPTER_RACE)
        if settings.max_rolling_batch_size > 999:
            entry = resolution.given["max_rolling_batch_size"]
            findings.warn(entry, f"{entry}: DJL is written for at most 999 slots")
        if settings.enable_abort and settings.batch_size >= settings.max_rolling_batch_size:
            findings.warn(
                resolution.given["enable_abort"],
                "an abort needs a free slot; set option.max_num_seqs below max_rolling_batch_size",
            )
    if settings.engine == "torch" and not {"maxWorkers", "option.enable_lora"} & entries.keys():
        findings.warn(
            None, "on a CPU, DJL may start two workers with a model each; set maxWorkers=1"
        )
    for entry in entries.values():
        if entry.name == "retry_threshold" and entry.value == "0":
            findings.warn(
                entry, f"with {entry}, one restart of the worker fails the model for good"
            )
        if entry.name in keys.NEURON.split():
            findings.error(entry, f"{entry.key} is for Neuron, on which Slotwise does not run")
    if not packaged:
        _check_javas_defaults(resolution)
    has_files = any(
        (settings.model_dir / name).is_file() for name in ("serving.properties", "config.json")
    )
    if (model := variables.get("HF_MODEL_ID")) and has_files and model != MOUNT:
        findings.error(
            "environment HF_MODEL_ID",
            "HF_MODEL_ID beside a model directory makes DJL load two models; use OPTION_MODEL_ID",
        )
