"""The servers that the exchanges were recorded on. Each name is that of a file of exchanges."""

import shutil

from tests.released import user_code
from tests.servers.conftest import new_server

NO_LORA = {"adapters": {}, "enable_lora": "false"}
LEGACY = {"legacy_error_status": "true"}
STRICT = {"max_pending_requests": 1, "max_request_bytes": 300}
LAX = {
    "unknown_parameters": "warn",
    "stream_format": "sse",
    "enable_abort": "false",
    "request_timeout": 2,
}
# A short-lived JVM starts much sooner without its optimising compiler.
QUICK_JAVA = {"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"}
# The delay is so long that two requests which are sent together always share a batch.
PAIRS = {"bare": {"batch_size": 2, "max_batch_delay": 20_000}}

# A name starts with the host and the mode. `own` is the model.py of the adapter of that name.
DEPLOYMENTS = {
    "native-rolling": {},
    "native-async": {},
    "native-dynamic": {},
    "native-rolling-tgi": {"tgi_compat": "true", "served_model_name": "first,second"},
    "native-async-legacy": {**LEGACY, **LAX, **NO_LORA},
    "native-async-hooks": {"model_py": user_code.HOOKS},
    "native-async-named": {"model_py": user_code.NAMED_FORMATTER, "output_formatter": "shout"},
    "native-rolling-json": {"output_formatter": "json", "api_key": "sesame"},
    "native-rolling-jsonlines": {"output_formatter": "jsonlines", **STRICT, **LEGACY},
    "native-rolling-sse": {"output_formatter": "sse", "stream_format": "jsonlines"},
    "native-rolling-json_chat": {"output_formatter": "json_chat", **STRICT},
    "native-rolling-jsonlines_chat": {"output_formatter": "jsonlines_chat"},
    "native-rolling-sse_chat": {"output_formatter": "sse_chat"},
    "djl-rolling": {},
    "djl-async": {},
    "djl-dynamic": {},
    "djl-dynamic-pairs": PAIRS,
    "djl-rolling-tgi": {"tgi_compat": "true", **LEGACY},
    "djl-rolling-formatters": {"model_py": user_code.ROLLING_FORMATTERS},
    "djl-async-formatters": {
        "model_py": user_code.ASYNC_FORMATTERS,
        "own": user_code.ADAPTER_FORMATTER,
    },
}


def deploy(name, tiny, folder):
    host, mode, *_ = name.split("-")
    options = dict(DEPLOYMENTS[name])
    own = shutil.copytree(tiny.c, folder / "own")
    (own / "model.py").write_text(options.pop("own", user_code.ADAPTER_HOOK))
    (own / "beside.py").write_text(user_code.BESIDE)
    shutil.copytree(tiny.c, folder / "model" / "staged" / "c")
    options.setdefault("adapters", {"a": tiny.a, "b": tiny.b, "own": own})
    return new_server(tiny, folder / "model", host, mode, "scripted", QUICK_JAVA, **options)
