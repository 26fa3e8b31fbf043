"""Tiny embedders and rerankers, built and saved by sentence-transformers itself."""

import json

import torch
import transformers

from tests.support import models

PAD = models.SECOND_EOS
EMBEDDER_TEMPLATE = (
    "{{ bos_token }}{% if task %}({{ task }}){% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}So:{% endif %}</s>"
)
PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}={{ m.content[0].text }};{% endfor %}Answer:"
)
# It ends in the padding token, which transformers' classifiers skip.
RERANKER_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
    "{% elif m.role == 'query' %}Q: {{ m.content }}{% elif m.role == 'document' %} D: "
    "{{ m.content }}{% endif %}{% endfor %} Good?<end>"
)


def save_tokenizer(folder, template=None, is_bert=False, **changes):
    """One token a byte. BERT's has a token at each end, and type ids."""
    import tokenizers

    tokenizer = models.byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<end>", template
    if is_bert:
        changes["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A </s>",
            pair="<s> $A </s> $B:1 </s>:1",
            special_tokens=[("<s>", models.BOS), ("</s>", models.EOS)],
        )
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    change_json(folder / "tokenizer_config.json", **changes)
    return folder


def change_json(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def bert(folder, auto=transformers.AutoModel, template=None, **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.BertConfig(
        vocab_size=264, num_attention_heads=2, initializer_range=0.2, **sizes, **changes
    )
    torch.manual_seed(1)
    auto.from_config(config).save_pretrained(folder)
    return save_tokenizer(folder, template, is_bert=True)


def llama(folder, auto=transformers.AutoModel, template=None, **changes):
    models.build(folder, **{"pad_token_id": PAD, **changes})
    if auto is not transformers.AutoModelForCausalLM:
        auto.from_pretrained(folder).save_pretrained(folder)
    return save_tokenizer(folder, template)


def save(model, folder):
    """Return the model as the library reads it back."""
    model.save(str(folder), create_model_card=False)
    return type(model)(str(folder), device="cpu", local_files_only=True)


def embedder(base, folder, layers, transformer=None, **arguments):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    modules = [Transformer(str(base), **transformer or {}), *layers]
    return save(SentenceTransformer(modules=modules, device="cpu", **arguments), folder)
