"""Lets vLLM's GPU model runner (V2) run on a CPU, with its kernels in Triton's interpreter.

Python imports this file at the start of every process that has this folder on PYTHONPATH, which
reaches vLLM's own worker processes too. The patches wait until their module is imported, so a
process that never uses vLLM pays nothing.
"""

import importlib.abc
import importlib.util
import os
import sys
import types

os.environ["TRITON_INTERPRET"] = "1"
os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"


def _add_cpu_backend(module):
    """vLLM turns Triton off on a CPU unless Triton lists a back end named cpu."""
    driver = types.SimpleNamespace(is_active=lambda: False)
    module.backends["cpu"] = types.SimpleNamespace(driver=driver, compiler=None)


def _use_torch_for_top_k(module):
    """The interpreter cannot run the top-k and top-p kernel."""
    module.HAS_TRITON = False
    # From 0.36, vLLM would then call a kernel that the CPU build lacks.
    module.apply_top_k_top_p_cpu = module.apply_top_k_top_p_pytorch


def _use_cpu_kernel_for_experts(module):
    """With LoRA on, vLLM chooses a kernel for experts that needs CUDA, even if none is adapted."""
    module.FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)


def _add_lora_kernel_flags(module):
    """The warm-up of 0.23 sets flags that only the GPU's LoRA kernels have."""
    flags = types.SimpleNamespace(no_lora_flag_cpu=[False], num_active_loras_cpu=[1])
    module.PunicaWrapperCPU.token_mapping_meta = flags
    module.PunicaWrapperCPU.prompt_mapping_meta = flags


def _add_log1p(module):
    """Some releases sample with CUDA's log1p, which the interpreter lacks."""
    if hasattr(module, "tldevice"):
        tl = module.tl
        module.tldevice.log1p = lambda x: tl.where(tl.abs(x) < 1e-4, x, tl.log(1 + x))


def _add_isnan(module):
    """The kernel that counts NaN logits calls CUDA's isnan, which the interpreter lacks."""
    module.libdevice = types.SimpleNamespace(isnan=lambda x: x != x)


class _TorchWithoutPinning:
    def __getattr__(self, name):
        return getattr(sys.modules["torch"], name)

    def tensor(self, *arguments, pin_memory=False, **keywords):
        return sys.modules["torch"].tensor(*arguments, **keywords)


def _do_not_pin_memory(module):
    """Some releases always pin a constraint's mask, which needs a GPU's driver."""
    module.torch = _TorchWithoutPinning()


_PATCHES = {
    "vllm.v1.worker.gpu.metrics.logits": _add_isnan,
    "vllm.v1.worker.gpu.structured_outputs": _do_not_pin_memory,
    "vllm.v1.worker.gpu.sample.gumbel": _add_log1p,
    "vllm.lora.punica_wrapper.punica_cpu": _add_lora_kernel_flags,
    "vllm.model_executor.layers.fused_moe.config": _use_cpu_kernel_for_experts,
    "triton.backends": _add_cpu_backend,
    "vllm.v1.sample.ops.topk_topp_sampler": _use_torch_for_top_k,
}


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        patch = _PATCHES.pop(name, None)
        spec = patch and importlib.util.find_spec(name)
        if not spec:
            return None
        run_module = spec.loader.exec_module

        def run_and_patch(module):
            run_module(module)
            patch(module)

        spec.loader.exec_module = run_and_patch
        return spec


sys.meta_path.insert(0, _PatchOnImport())
