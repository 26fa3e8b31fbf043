"""The contenders on real vLLM, and which of their processes are the front end."""

import json
import os
import sys
from pathlib import Path

import psutil
import transformers

from benchmarks.handler_cost import smol
from tests.support import djl, models
from tests.support.servers import VLLM_ON_CPU, Server, vllm_serve, write_model_dir

STREAMS = 64
RUST_FRONT_END = djl.ROOT / ".components" / "vllm-rs"
OPTIONS = {name: value for name, value in VLLM_ON_CPU.items() if name != "llm_engine"}
_SIZES = {"max_model_len": 8448, "max_num_batched_tokens": 4096, "kv_cache_memory_bytes": 160 << 20}
# SmolLM2's own template, but it prints tools.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build_model(folder: Path) -> Path:
    """Build two layers under SmolLM2's vocabulary, so that the front end has real work."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol())
    tokenizer.chat_template = _TEMPLATE
    model = models.build(folder, vocab_size=len(tokenizer), max_position_embeddings=8448)
    tokenizer.save_pretrained(model)
    return Path(model)


def bare(folder: Path, model: Path | str, threads: int = 1, **changes: object) -> Server:
    arguments = {**OPTIONS, **_SIZES, "model": str(model), "max_num_seqs": STREAMS, **changes}
    arguments.update(dtype="float32", enforce_eager=True)
    escaped = json.dumps(arguments).replace("{", "{{").replace("}", "}}")
    command = [sys.executable, "-m", "benchmarks.bare_vllm", "{port}", escaped]
    return Server(folder, "vllm", command=command, env={"OMP_NUM_THREADS": str(threads)})


def handler(folder: Path, model: Path, host: str, mode: str, **options: object) -> Server:
    sizes = {**_SIZES, "max_rolling_batch_size": STREAMS, "tensor_parallel_degree": 1}
    settings = {**OPTIONS, **sizes, **options}
    # DJL's rolling handler would otherwise run the core in its own process.
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"} if "rolling_batch" in options else None
    return Server(write_model_dir(folder, mode, model_id=model, **settings), host, env=variables)


def from_checkout(folder: Path, model: Path, checkout: Path) -> Server:
    """Serve natively from that checkout's source, whichever Slotwise is installed."""
    source = checkout.resolve() / "handlers"
    if not (source / "slotwise").is_dir():
        raise FileNotFoundError(f"{checkout} is not a checkout of Slotwise")
    settings = {**OPTIONS, **_SIZES, "llm_engine": "vllm", "max_rolling_batch_size": STREAMS}
    write_model_dir(folder, "async", model_id=model, **settings)
    path = os.pathsep.join(filter(None, (str(source), os.environ.get("PYTHONPATH"))))
    serve = [sys.executable, "-m", "slotwise", "serve", str(folder), "--port", "{port}"]
    return Server(folder, "native", command=["env", f"PYTHONPATH={path}", *serve])


def _size_flags() -> list[str]:
    sizes = [word for name, value in _SIZES.items() for word in (f"--{name}", str(value))]
    return [*sizes, "--max-num-seqs", str(STREAMS), "--disable-uvicorn-access-log"]


def plugin(folder: Path, model: Path) -> Server:
    """The command of `own_front_end`, with Slotwise as its plugin."""
    server: Server = vllm_serve(model, folder, *_size_flags(), env={"VLLM_PLUGINS": "slotwise"})
    return server


def own_front_end(folder: Path, model: Path, *flags: str, rust: bool = False) -> Server:
    sizes = _size_flags()
    variables = {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_RUST_FRONTEND_PATH": str(RUST_FRONT_END)}
    server: Server = vllm_serve(model, folder, *sizes, *flags, env=variables if rust else None)
    return server


def processes(server: Server) -> dict[str, list[psutil.Process]]:
    """The front end is every process but the JVM, the engine's core and that core's children."""
    family = server.family()
    cores = [process for process in family if "EngineCore" in " ".join(process.cmdline())]
    engine = [*cores, *(child for core in cores for child in core.children(recursive=True))]
    if not engine:
        raise RuntimeError("vLLM's engine core was not found")
    groups = {"engine": engine, "front": [process for process in family if process not in engine]}
    groups.setdefault("jvm" if server.host == "djl" else "front", []).append(server.process)
    return groups
