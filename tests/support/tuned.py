"""Adapters that are not plain LoRA, as peft saves them. Each builder also returns peft's model."""

import peft
import torch
import transformers

from tests.support import models

TARGETS = ["q_proj", "v_proj", "down_proj"]
NEW_TOKENS = {"<order>": 264, "<done>": 265}
TEMPLATE = "{{ bos_token }}<order>{{ messages[0].content }}"
LABELS = ["angry", "calm", "glad"]


def lora(**changes):
    return peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": TARGETS, **changes})


def train(model, config, folder, spread=0.1, **saving):
    """Noise on every trainable weight stands in for training."""
    torch.manual_seed(3)
    tuned = peft.get_peft_model(model, config)
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += spread * torch.randn_like(weight)
    tuned.save_pretrained(folder, **saving)
    return tuned.eval()


def language_model(base, folder, config, **more):
    return train(transformers.AutoModelForCausalLM.from_pretrained(base), config, folder, **more)


def dora(base, folder):
    return language_model(base, folder, lora(use_dora=True, task_type="CAUSAL_LM"))


def with_tokens(base, folder, rows=272, saving=None, **changes):
    """Two new tokens, of which one ends a reply, and a template that has the other."""
    tokenizer = models.byte_tokenizer()
    tokenizer.add_tokens(list(NEW_TOKENS), special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<done>", TEMPLATE
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return train(model, lora(task_type="CAUSAL_LM", **changes), folder, **saving or {})


def added_tokens(base, folder):
    return with_tokens(base, folder, modules_to_save=["embed_tokens", "lm_head"])


def classifier(base, folder, **changes):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, id2label=dict(enumerate(LABELS)), ignore_mismatched_sizes=True
    )
    model.config.save_pretrained(folder)
    return train(model, lora(task_type="SEQ_CLS", **changes), folder)


def greedy(model, ids, count=8):
    inputs = torch.tensor([ids])
    output = model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=models.EOS,
    )
    return output[0, len(ids) :].tolist()


@torch.no_grad()
def logits(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0]
