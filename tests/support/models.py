"""Tiny random models and adapters, and what transformers and peft generate with them."""

import functools
import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
BOS, EOS, SECOND_EOS = 256, 257, 258
HIDDEN = 128
TEMPLATE = (
    "{{ bos_token }}{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ greeting | default('assistant') }}:{% endif %}"
)


def byte_tokenizer():
    """One token a byte, whose id is the byte's value, and a start token before each text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable}
    vocabulary.update({chr(256 + index): byte for index, byte in enumerate(others)})
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<end>"])
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<unused>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def build(folder, family="llama", **changes):
    shared = {"vocab_size": 264, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    if family == "gpt2":
        sizes = {"n_embd": HIDDEN, "n_layer": 2, "n_head": 4, "n_positions": 512}
    else:
        sizes = {
            "hidden_size": HIDDEN,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "max_position_embeddings": 512,
        }
    # Wider weights than usual, so that the likeliest token wins by more than rounding.
    settings = {**shared, **sizes, "initializer_range": 0.2, **changes}
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def build_adapter(base, folder, seed, *, binary=False, **changes):
    import peft

    torch.manual_seed(seed)
    targets = ["q_proj", "v_proj", "o_proj", "down_proj"]
    options = {"r": 8, "lora_alpha": 16, "target_modules": targets, **changes}
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**options)
    )
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            weight.data.normal_(std=0.1)
    model.save_pretrained(folder, safe_serialization=not binary)
    return Path(folder)


def altered(source, folder, tensors=None, fails_to_load=False, **config):
    """Copy an adapter, changing its tensors through a function and its config by keyword.

    One that `fails_to_load` passes vetting, and the scripted engine then refuses it.
    """
    from safetensors.torch import load_file, save_file

    if fails_to_load:
        config["auto_mapping"] = {"fails_to_load": True}
    shutil.copytree(source, folder)
    if tensors:
        file = folder / "adapter_model.safetensors"
        save_file(tensors({key: one.clone() for key, one in load_file(file).items()}), file)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **config}))
    return folder


@functools.cache
def load(base, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


def ids_of(text):
    return [BOS, *text.encode()]


def reference(base, prompt, count, adapter=None, **options):
    """Return the token ids that greedy `generate` gives for one prompt alone."""
    ids = torch.tensor([ids_of(prompt) if isinstance(prompt, str) else prompt])
    output = load(base, adapter).generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        **{"do_sample": False, "pad_token_id": EOS, **options},
    )
    return output[0, ids.shape[1] :].tolist()


@torch.no_grad()
def logprobs(base, ids, adapter=None):
    """Return, for each position, the log-probabilities of the token after it."""
    return load(base, adapter)(torch.tensor([ids])).logits[0].log_softmax(-1)


@torch.no_grad()
def embeddings(base, text):
    return load(base).get_input_embeddings()(torch.tensor(ids_of(text)))
