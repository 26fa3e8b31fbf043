from dataclasses import dataclass, field


@dataclass
class LoraConfig:
    lora_dir: list = field(default_factory=list)
    lora_ckpt_source: str = "hf"
    max_lora_rank: int = 64
    lora_target_modules: list = field(default_factory=list)
    trtllm_modules_to_hf_modules: dict = field(default_factory=dict)
    max_loras: int | None = None
    max_cpu_loras: int | None = None
