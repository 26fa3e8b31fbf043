"""How many GPUs the parallel settings need on one host, and whether they get them."""

from dataclasses import dataclass

from slotwise.settings.model import Settings


@dataclass(frozen=True, slots=True)
class Layout:
    """The degrees of parallelism, and how they are spread over hosts."""

    tensor: int | None  # None takes every GPU that the other degrees leave
    pipeline: int
    context: int  # prefill context parallelism, which takes GPUs of its own
    replicas: int  # data-parallel replicas on all hosts together
    local_replicas: int  # those on this host, when `hosts` is 1
    hosts: int  # vLLM's nnodes
    on_ray: bool  # Ray chooses the hosts, so this host's GPUs say nothing about what fits
    headless: bool  # this host only computes, for a first host that takes the requests

    @property
    def on_one_host(self) -> bool:
        return self.hosts == 1 and self.local_replicas == self.replicas and not self.on_ray

    @property
    def tensor_groups(self) -> int:
        """Return how many groups of `tensor` GPUs there are on the `hosts` together."""
        replicas = self.replicas if self.hosts > 1 else self.local_replicas
        return self.pipeline * self.context * replicas

    def tensor_degree(self, gpus: int) -> int:
        """Return the tensor degree where each host has this many GPUs. A CPU host has none."""
        if self.tensor:
            return self.tensor
        if self.on_ray:
            return max(gpus // self.pipeline, 1)
        # A first host may leave every replica to the others, and then has no group of its own.
        groups = self.tensor_groups or self.pipeline * self.context
        return max(gpus * self.hosts // groups, 1)

    def gpus_needed(self, gpus: int) -> int:
        """Return how many GPUs the engine takes on a host that has this many."""
        return self.tensor_degree(gpus) * self.tensor_groups // self.hosts

    def describe(self, gpus: int) -> str:
        degrees = {
            "pipeline": self.pipeline,
            "context": self.context,
            "data": self.replicas if self.hosts > 1 else self.local_replicas,
        }
        text = f"tensor {self.tensor_degree(gpus)}"
        for name, degree in degrees.items():
            if degree > 1:
                text += f" x {name} {degree}"
        if self.hosts > 1:
            text += f" over {self.hosts} hosts"
        return text


def _number(settings: Settings, name: str, default: int) -> int:
    """Read a whole number. Any other value is reported where the argument's type is checked."""
    text = settings.engine_args.get(name, "")
    return int(text) if text.isdecimal() else default


def ray_options(settings: Settings) -> list[str]:
    """Return the names of the options that ask for Ray."""
    names = ("distributed_executor_backend", "data_parallel_backend")
    return [name for name in names if settings.engine_args.get(name) == "ray"]


def layout_of(settings: Settings) -> Layout:
    replicas = max(_number(settings, "data_parallel_size", 1), 1)
    # Behind a load balancer of the user's, every host takes requests itself.
    one_replica_here = (
        settings.engine_flag("data_parallel_external_lb")
        or _number(settings, "data_parallel_rank", -1) >= 0
    )
    takes_requests = one_replica_here or settings.engine_flag("data_parallel_hybrid_lb")
    local_replicas = _number(settings, "data_parallel_size_local", replicas)
    return Layout(
        tensor=settings.tensor_parallel_degree,
        pipeline=settings.pipeline_parallel_degree,
        context=max(_number(settings, "prefill_context_parallel_size", 1), 1),
        replicas=replicas,
        local_replicas=1 if one_replica_here else local_replicas,
        hosts=max(_number(settings, "nnodes", 1), 1),
        on_ray=bool(ray_options(settings)),
        headless=_number(settings, "node_rank", 0) > 0 and not takes_requests,
    )


def too_few_gpus(layout: Layout, gpus: int) -> str | None:
    """Say what to change if a host with this many GPUs cannot hold its part of the layout."""
    needed = layout.gpus_needed(gpus)
    if layout.on_ray or not 0 < gpus < needed:
        return None
    fitting = gpus * layout.hosts // layout.tensor_groups
    if fitting:
        edit = f"lower the tensor degree to {fitting}, or remove it"
    else:
        edit = "lower option.data_parallel_size or the pipeline degree"
    return f"{layout.describe(gpus)} needs {needed} GPUs here, but {gpus} can be seen; {edit}"


def idle_gpus(layout: Layout, gpus: int) -> str | None:
    """Say what to change if the layout leaves some of this host's GPUs without work."""
    needed = layout.gpus_needed(gpus)
    if layout.on_ray or not 0 < needed < gpus:
        return None
    text = f"{layout.describe(gpus)} leaves {gpus - needed} of {gpus} GPUs idle"
    replicas = gpus * layout.replicas // needed
    if layout.on_one_host and replicas > layout.replicas:
        text += f"; on vLLM, option.data_parallel_size={replicas} puts replicas on them"
    return text


def hidden_by_djl(layout: Layout, granted: int) -> str | None:
    """Say what to change if DJL's worker needs more than the `granted` GPUs that it can see.

    DJL shows a worker tensor_parallel_degree x pipeline_parallel_degree GPUs, and starts further
    workers on the rest. It does not read vLLM's spellings, and without a degree it shows them all.
    """
    needed = layout.gpus_needed(granted)
    if layout.on_ray or needed <= granted:
        return None
    return (
        f"{layout.describe(granted)} needs {needed} GPUs, but DJL shows its worker only {granted}; "
        f"write option.tensor_parallel_size={layout.tensor_degree(granted)} in place of "
        "option.tensor_parallel_degree, so that one worker sees every GPU"
    )
