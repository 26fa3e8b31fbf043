"""How the parallel settings share out 1, 4 and 8 GPUs, natively and under DJL."""

import sys
import types

import pytest

from slotwise.common.errors import LoadError
from slotwise.engines.base import parallel_degree
from slotwise.preflight.inspection import inspect
from slotwise.settings import load, parallel
from tests.support import djl
from tests.support.servers import write_model_dir

MULTI_NODE = djl.ROOT / "properties" / "vllm-multi-node"


@pytest.fixture
def folder(tmp_path):
    def write(**options):
        return write_model_dir(
            tmp_path, "async", **{"model_id": "a/b", "llm_engine": "vllm", **options}
        )

    return write


@pytest.fixture
def native(folder):
    return lambda **options: load.for_native_host(folder(**options), {})


@pytest.fixture
def under_djl(folder, monkeypatch):
    """Load as DJL's first worker would on a host with `gpus`. Returns its settings and its GPUs."""

    def start(gpus, variable=None, **options):
        sent = {name: str(value) for name, value in {"llm_engine": "vllm", **options}.items()}
        if variable:
            monkeypatch.setenv("TENSOR_PARALLEL_DEGREE", variable)
        pipeline = int(sent.setdefault("pipeline_parallel_degree", "1"))
        degree = sent.get("tensor_parallel_degree", variable or "max")
        tensor = gpus // pipeline if degree == "max" else int(degree)
        sent.update(tensor_parallel_degree=str(tensor), device_id="0")
        sent["model_dir"] = str(folder(**options))
        shown = tensor * pipeline
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(shown))))
        return load.from_djl(sent, asynchronous=True), shown

    return start


def findings(path, **variables):
    return [f"{one.level}: {one.message}" for one in inspect(path, None, variables).findings]


FULL_HOSTS = [
    (1, {}, 1),
    (4, {}, 4),
    (8, {}, 8),
    (4, {"data_parallel_size": 2}, 2),
    (4, {"data_parallel_size": 4}, 1),
    (8, {"data_parallel_size": 2}, 4),
    (8, {"data_parallel_size": 2, "tensor_parallel_degree": "max"}, 4),
    (8, {"data_parallel_size": 2, "tensor_parallel_size": 4}, 4),
    (8, {"data_parallel_size": 2, "pipeline_parallel_degree": 2}, 2),
    (8, {"pipeline_parallel_size": 2}, 4),
    (8, {"prefill_context_parallel_size": 2}, 4),
    (8, {"data_parallel_size": 4, "data_parallel_size_local": 2}, 4),
    (8, {"data_parallel_size": 4, "data_parallel_rank": 1}, 8),
    (8, {"nnodes": 2, "pipeline_parallel_size": 2}, 8),
    (8, {"nnodes": 2, "pipeline_parallel_size": 2, "tensor_parallel_size": 8}, 8),
    (8, {"nnodes": 2, "pipeline_parallel_size": 2, "tensor_parallel_degree": 8}, 8),
    (4, {"nnodes": 2, "data_parallel_size": 4}, 2),
    (1, {"nnodes": 2}, 2),
]


@pytest.mark.parametrize(("gpus", "options", "tensor"), FULL_HOSTS)
def test_both_hosts_use_every_gpu(native, under_djl, monkeypatch, gpus, options, tensor):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    in_worker, shown = under_djl(gpus, **options)
    assert shown == gpus
    for settings in (native(**options), in_worker):
        layout = parallel.layout_of(settings)
        assert (parallel_degree(settings), layout.gpus_needed(gpus)) == (tensor, gpus)
        assert not parallel.too_few_gpus(layout, gpus) and not parallel.idle_gpus(layout, gpus)


@pytest.mark.parametrize(
    ("gpus", "options", "words"),
    [
        (1, {"data_parallel_size": 2}, "needs 2 GPUs here, but 1 can be seen; lower option.data"),
        (4, {"data_parallel_size": 2, "tensor_parallel_size": 4}, "lower the tensor degree to 2"),
        (8, {"nnodes": 2, "tensor_parallel_size": 32}, "lower the tensor degree to 16"),
    ],
)
def test_too_few_gpus(native, gpus, options, words):
    layout = parallel.layout_of(native(**options))
    assert words in parallel.too_few_gpus(layout, gpus)
    assert parallel.too_few_gpus(layout, 0) is None  # a CPU runs any number of processes


@pytest.mark.parametrize("gpus", [4, 8])
@pytest.mark.parametrize("more", ["data_parallel_size", "pipeline_parallel_size"])
def test_a_degree_that_hides_gpus_is_refused_with_an_edit_that_works(folder, under_djl, gpus, more):
    half = gpus // 2
    edit = f"write option.tensor_parallel_size={half} in place of option.tensor_parallel_degree"
    (said,) = findings(folder(tensor_parallel_degree=half, **{more: 2}))
    assert said.startswith("error") and edit in said
    with pytest.raises(LoadError, match=edit):
        under_djl(gpus, tensor_parallel_degree=half, **{more: 2})

    assert not findings(folder(tensor_parallel_size=half, **{more: 2}))
    settings, shown = under_djl(gpus, tensor_parallel_size=half, **{more: 2})
    assert parallel.layout_of(settings).gpus_needed(shown) == shown == gpus


def test_a_degree_from_a_variable_is_the_users_too(under_djl):
    with pytest.raises(LoadError, match="shows its worker only 4"):
        under_djl(8, variable="4", data_parallel_size=2)


@pytest.mark.parametrize("degree", [1, 4])
def test_djls_own_workers_keep_their_degree(under_djl, degree):
    settings, shown = under_djl(8, tensor_parallel_degree=degree)
    assert parallel.layout_of(settings).tensor_degree(shown) == shown == degree


@pytest.mark.parametrize(
    "options",
    [
        {"llm_engine": "torch"},
        {"distributed_executor_backend": "ray", "pipeline_parallel_size": 2},
    ],
)
def test_the_degree_that_djl_fills_in_stays_for_torch_and_ray(under_djl, options):
    assert under_djl(8, **options)[0].tensor_parallel_degree == 8


@pytest.mark.parametrize("gpus", [1, 4, 8])
def test_idle_gpus_are_reported(folder, under_djl, monkeypatch, capsys, gpus):
    (said,) = findings(folder(tensor_parallel_size=1))
    assert said.startswith("warning") and "write option.tensor_parallel_degree=1" in said
    settings, shown = under_djl(gpus, tensor_parallel_size=1)
    monkeypatch.setattr("torch.cuda.device_count", lambda: shown)
    assert parallel_degree(settings) == 1
    words = f"{gpus - 1} of {gpus} GPUs idle; on vLLM, option.data_parallel_size={gpus}"
    assert (words in capsys.readouterr().out) == (gpus > 1)


def test_the_multi_node_profile_fills_both_hosts():
    for variables, headless in (({}, False), ({"OPTION_NODE_RANK": "1"}, True)):
        layout = parallel.layout_of(load.for_native_host(MULTI_NODE, variables))
        assert (layout.gpus_needed(8), layout.headless, layout.on_ray) == (8, headless, False)


def test_mistakes_on_several_hosts(folder, under_djl):
    two = {"nnodes": 2, "master_addr": "node0.example"}
    for options, words in (
        ({"nnodes": 2}, "warning: option.nnodes=2 needs option.master_addr"),
        ({"node_rank": 1}, "error: option.node_rank=1 must be below option.nnodes"),
        ({**two, "node_rank": 1}, "start it with slotwise serve"),
        ({**two, "enable_lora": "true"}, "adapters from node 0's TMPDIR"),
        ({**two, "tensor_parallel_degree": 16}, "DJL looks for all 16 GPUs on one host"),
        ({"distributed_executor_backend": "ray"}, "the LMI image has no Ray"),
    ):
        assert any(words in said for said in findings(folder(**options))), options
    with pytest.raises(LoadError, match="start it with slotwise serve"):
        under_djl(8, node_rank=1, **two)


def test_a_node_behind_the_users_load_balancer_takes_requests(native):
    options = {"nnodes": 2, "node_rank": 1, "data_parallel_size": 2}
    assert parallel.layout_of(native(**options)).headless
    assert not parallel.layout_of(native(data_parallel_external_lb="true", **options)).headless


@pytest.mark.vllm
@pytest.mark.parametrize("name", ["distributed_executor_backend", "data_parallel_backend"])
def test_ray_is_refused_by_name_when_it_is_missing(native, monkeypatch, name):
    from slotwise.engines.vllm.parallel import prepare

    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(LoadError, match=f"option.{name}=ray is refused: Ray is not installed"):
        prepare(native(**{name: "ray"}), None)


@pytest.mark.vllm
def test_the_load_stops_when_gpus_are_too_few(native, monkeypatch):
    from slotwise.engines.vllm.parallel import prepare

    one_gpu = types.SimpleNamespace(is_cuda_alike=lambda: True, device_count=lambda: 1)
    monkeypatch.setattr("slotwise.engines.vllm.parallel.current_platform", one_gpu)
    with pytest.raises(LoadError, match="tensor 1 x data 2 needs 2 GPUs"):
        prepare(native(data_parallel_size=2), None)
