"""Settings that are valid for Slotwise, but that DJL's Java does not read as they were meant."""

import re
from collections.abc import Mapping

from slotwise.core.errors import nearest
from slotwise.settings import keys, mode, parallel
from slotwise.settings.findings import Entry, Findings
from slotwise.settings.resolve import Resolution

ENTRY_POINT = "slotwise.handler"
MPI_EDIT = (
    "set option.rolling_batch=slotwise (any name but trtllm), option.llm_engine=trtllm and "
    "option.backend=pytorch, and remove option.mpi_mode and engine=MPI"
)
ADAPTER_RACE = (
    "in rolling mode, DJL loses the running requests when an adapter is registered, updated or "
    "removed during a step; adapters/ is safe, but live changes need async mode or the native host"
)
HEADLESS = (
    "a node with option.node_rank above 0 takes no requests, so DJL cannot run it; "
    "start it with slotwise serve"
)
_BATCH_NAMES = ("auto", "disable", "vllm", "trtllm", "torch", "slotwise")


def check_reading(entries: Mapping[str, Entry], findings: Findings) -> None:
    """Find values that Java misreads. The native host follows Java, so these hold there too."""
    for entry in entries.values():
        name, value = entry.name, entry.value
        prefixed = entry.key != name
        if name in keys.JAVA_BARE and prefixed:
            findings.warn(entry, f"DJL reads {name} only without option. in front")
        elif name in keys.JAVA_OPTIONS and not prefixed:
            findings.warn(entry, f"DJL reads {name} only with option. in front")
        elif name not in keys.JAVA_READS or re.search(r"\s#|^[\"']", value):
            continue
        elif entry.raw != value:
            findings.error(entry, f"{entry} ends in a blank, and Java does not trim it; remove it")
        elif name in keys.JAVA_BOOLEANS and value.lower() not in ("true", "false"):
            findings.error(entry, f"{entry}: Java reads anything but true as false")
        elif name in keys.JAVA_INTEGERS and not re.fullmatch(r"-?\d+", value):
            reported = any(finding.source == entry.source for finding in findings.errors)
            if not reported and (name, value) != ("tensor_parallel_degree", "max"):
                findings.error(entry, f"{entry}: Java needs an integer here")
    _check_mode(entries, findings)


def _check_mode(entries: Mapping[str, Entry], findings: Findings) -> None:
    batch = entries.get("option.rolling_batch")
    name = batch.value if batch else "auto"
    if batch and mode.batch_size(entries) > 1 and name not in ("auto", "disable"):
        findings.warn(batch, f"{batch} has no effect: with batch_size above 1, DJL disables it")
    elif name.lower() in ("", "false", "off", "no", "none", "0") or (
        name not in _BATCH_NAMES and nearest(name, ("auto", "disable"), cutoff=0.8)
    ):
        findings.error(batch, f"{batch} turns rolling on; only exactly disable turns it off")
    elif name in ("lmi-dist", "scheduler", "deepspeed"):
        findings.warn(batch, f"{batch} is old and is served by vLLM; write vllm")
    elif name not in _BATCH_NAMES and (meant := nearest(name, _BATCH_NAMES, cutoff=0.7)):
        findings.warn(batch, f"{batch} is not a name that DJL knows; did you mean {meant}?")
    asynchronous = entries.get("option.async_mode")
    decision = mode.predict(entries)
    if asynchronous and asynchronous.value.lower() == "false" and decision.asynchronous:
        findings.warn(
            asynchronous,
            f"DJL overrides {asynchronous} unless option.rolling_batch names a batch or is disable",
        )
    for key in ("batch_size", "max_dynamic_batch_size"):
        if mode.batch_size(entries, key) > 1 and decision.mode != "dynamic":
            findings.error(
                entries[key],
                f"{entries[key]} makes DJL batch requests in {decision.mode} mode; remove it, "
                "or use batch_size without option.async_mode",
            )


def _check_gpus(resolution: Resolution) -> None:
    """Compare the GPUs that DJL would give a worker with those that the engine would take."""
    entries, findings = resolution.entries, resolution.findings
    layout = parallel.layout_of(resolution.settings)
    if layout.headless:
        findings.warn(resolution.given["node_rank"], HEADLESS)
    for name in parallel.ray_options(resolution.settings):
        entry = resolution.given[name]
        findings.warn(entry, f"{entry}: the LMI image has no Ray; add it, or use option.nnodes")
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


def check_deployment(resolution: Resolution, variables: Mapping[str, str]) -> None:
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
    _check_gpus(resolution)
    if settings.mode == "rolling":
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
    retries = ("retry_threshold", "option.retry_threshold")
    if not (entries.keys() & retries or variables.get("SERVING_RETRY_THRESHOLD")):
        findings.warn(
            None,
            "after one restart of its worker, DJL marks the model failed for good; "
            "set retry_threshold=10",
        )
    has_files = any(
        (settings.model_dir / name).is_file() for name in ("serving.properties", "config.json")
    )
    if (model := variables.get("HF_MODEL_ID")) and has_files and model != "/opt/ml/model":
        findings.error(
            "environment HF_MODEL_ID",
            "HF_MODEL_ID beside a model directory makes DJL load two models; use OPTION_MODEL_ID",
        )
