"""Which adapters are merged, and which are refused: by the load, by `check`, and beside others."""

import filecmp
import importlib.util
import json
import math

import peft
import pytest
import torch
import transformers

from slotwise.adapters.files import MERGE_COMMAND
from slotwise.common.errors import LoadError, RequestError
from slotwise.engines.download import fetch_model
from slotwise.preflight.inspection import inspect
from slotwise.settings import load
from tests.support import models, sentence_models, tuned
from tests.support.servers import write_model_dir
from tests.support.tuned import TARGETS, lora

SAMPLE = [*models.ids_of("Hello"), 263]
NEW_IDS = list(tuned.NEW_TOKENS.values())
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
ENDS = ["embed_tokens", "lm_head"]


@pytest.fixture
def fetch(tmp_path, merges, scratch):
    def fetch_(adapter, **options):
        options = {"model_id": adapter, "llm_engine": "torch", **options}
        return fetch_model(load.for_native_host(write_model_dir(tmp_path / "m", **options), {}))

    return fetch_


def findings_of(tmp_path, adapter, **options):
    model_dir = write_model_dir(tmp_path / "checked", "async", model_id=adapter, **options)
    findings = inspect(model_dir, None, {}).findings
    return [one for one in findings if one.level == "error" or "will be merged" in one.message]


def assert_equals_peft(settings, model, ids=SAMPLE, auto=transformers.AutoModelForCausalLM):
    assert settings.peft_folder is None
    merged = auto.from_pretrained(settings.model)
    expected = tuned.logits(model, ids)
    torch.testing.assert_close(tuned.logits(merged, ids), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("engine", ["torch", "vllm"])
@pytest.mark.parametrize(
    "config",
    [
        lambda: lora(modules_to_save=["norm", "lm_head"]),
        lambda: lora(init_lora_weights="pissa"),
        lambda: lora(trainable_token_indices=[72, 263]),
        lambda: peft.IA3Config(target_modules=TARGETS, feedforward_modules=["down_proj"]),
        lambda: peft.LoHaConfig(target_modules=TARGETS),
        lambda: peft.VeraConfig(target_modules=["q_proj"], r=8),
    ],
    ids=["modules_to_save", "pissa", "trainable_tokens", "ia3", "loha", "vera"],
)
def test_other_methods_are_merged_as_check_predicts(tiny, tmp_path, fetch, config, engine):
    model = tuned.language_model(tiny.base, folder := tmp_path / "adapter", config())
    (finding,) = findings_of(tmp_path, folder, llm_engine=engine)
    assert finding.level == "warning"
    assert_equals_peft(fetch(folder, llm_engine=engine), model)


@pytest.mark.parametrize(
    ("of_base", "changes"),
    [
        ({}, {}),
        ({}, {"target_modules": [*TARGETS, *ENDS]}),
        ({}, {"trainable_token_indices": NEW_IDS}),
        ({"vocab_size": 272}, {}),  # the base has spare rows, so only the tokenizer differs
        ({"tie_word_embeddings": True}, {"modules_to_save": ENDS}),
        ({"tie_word_embeddings": True}, {"trainable_token_indices": NEW_IDS}),
        (
            {"tie_word_embeddings": True},
            {
                "trainable_token_indices": NEW_IDS,
                "rows": 266,
                "saving": {"save_embedding_layers": False},
            },
        ),
    ],
)
def test_each_way_to_add_tokens(tmp_path, fetch, of_base, changes):
    base = models.build(tmp_path / "base", **of_base)
    model = tuned.with_tokens(base, folder := tmp_path / "adapter", **changes)
    assert [finding.level for finding in findings_of(tmp_path, folder)] == ["warning"]
    settings = fetch(folder)
    assert_equals_peft(settings, model, [*SAMPLE, *NEW_IDS])
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    assert tokenizer("<order><done>").input_ids == [models.BOS, *NEW_IDS]


def test_a_head_replaces_the_bases_and_needs_no_labels(tmp_path, fetch):
    auto = transformers.AutoModelForSequenceClassification
    base = sentence_models.bert(tmp_path / "base", auto, num_labels=5)
    model = tuned.classifier(base, folder := tmp_path / "adapter", target_modules=["query"])
    (folder / "config.json").unlink()
    assert_equals_peft(fetch(folder, task="classify"), model, auto=auto)
    with pytest.raises(LoadError, match=r"is a classifier; set option\.task"):
        fetch(folder)


def test_a_template_in_the_tokenizers_config_replaces_the_bases(dora, tmp_path, fetch):
    folder = models.altered(dora.folder, tmp_path / "adapter")
    own = {"chat_template": tuned.TEMPLATE, "eos_token": "<unused>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    tokenizer = transformers.AutoTokenizer.from_pretrained(fetch(folder).model)
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == (tuned.TEMPLATE, 263)


@pytest.mark.parametrize("engine", ["torch", "vllm"])
def test_plain_lora_is_not_merged(wide, tmp_path, fetch, merges, engine):
    folder = models.altered(wide.adapters["head"], tmp_path / "adapter")
    models.byte_tokenizer().save_pretrained(folder)
    assert fetch(folder, llm_engine=engine).peft_folder == folder and not merges
    assert not findings_of(tmp_path, folder, llm_engine=engine)


def test_an_adapter_in_s3_is_merged(dora, bucket, fetch):
    bucket.put_folder("dora", dora.folder)
    assert_equals_peft(fetch(f"s3://{bucket.name}/dora"), dora.peft)


def without(part):
    return lambda tensors: {key: one for key, one in tensors.items() if part not in key}


def with_nan(tensors):
    tensors[f"{Q_PROJ}.lora_magnitude_vector"][0] = math.nan
    return tensors


def on_layer_7(tensors):
    return {key.replace("layers.1.", "layers.7."): one for key, one in tensors.items()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": with_nan}, "q_proj.lora_magnitude_vector holds NaN"),
        ({"tensors": without("magnitude")}, "has no lora_magnitude_vector"),
        ({"tensors": without("0.self_attn.q_proj.lora_B")}, "only one of lora_A and lora_B"),
        ({"tensors": on_layer_7}, "layers.7.* the model has fewer layers"),
        ({"alora_invocation_tokens": [1]}, "cannot merge .* alora_invocation_tokens"),
        ({"peft_type": "PROMPT_TUNING"}, 'cannot merge the peft_type "PROMPT_TUNING"'),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
    ],
)
async def test_what_the_files_show_is_refused_everywhere_without_the_command(
    dora, tmp_path, fetch, local, changes, message
):
    folder = models.altered(dora.folder, tmp_path / "adapter", **changes)
    with pytest.raises(LoadError, match=message):
        fetch(folder)
    assert [finding.level for finding in findings_of(tmp_path, folder)] == ["error"]
    async with local(enable_lora="true") as service:
        with pytest.raises(RequestError, match=message) as refusal:
            await service.adapters.register("a", str(folder))
    assert MERGE_COMMAND not in refusal.value.message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": without("0.self_attn.q_proj")}, r"no weights for .*0\.self_attn\.q_proj"),
        ({"target_modules": TARGETS[:2]}, r"leave its .*down_proj.* unloaded"),
        ({"modules_to_save": ["lm_head"]}, r"no weights for .*lm_head"),
        ({"r": 4}, "size mismatch"),
        ({"use_next_years_variant": True}, 'would ignore its "use_next_years_variant"'),
        ({"peft_type": "NEXT"}, 'does not know its peft_type "NEXT"'),
    ],
)
def test_what_peft_would_get_wrong_stops_the_load(dora, tmp_path, fetch, scratch, changes, message):
    with pytest.raises(LoadError, match=message):
        fetch(models.altered(dora.folder, tmp_path / "adapter", **changes))
    assert not list(scratch.glob("slotwise-*/*/*"))


def test_new_tokens_without_their_rows_stop_the_load(tiny, tmp_path, fetch):
    tuned.with_tokens(tiny.base, tmp_path / "adapter", saving={"save_embedding_layers": False})
    with pytest.raises(LoadError, match=r"finite values for all of model\.embed_tokens\.weight"):
        fetch(tmp_path / "adapter")


def test_a_pooler_that_nobody_saved_stops_the_load(tmp_path, fetch):
    base = sentence_models.bert(tmp_path / "base", transformers.AutoModelForMaskedLM)
    tuned.classifier(base, tmp_path / "adapter", target_modules=["query"])
    with pytest.raises(LoadError, match=r"finite values for all of bert\.pooler"):
        fetch(tmp_path / "adapter", task="classify")


def test_a_merge_that_changes_the_logits_stops_the_load(dora, fetch, monkeypatch):
    monkeypatch.setattr(peft.LoraModel, "merge_and_unload", lambda self, **_: self.unload())
    with pytest.raises(LoadError, match="does not answer as the adapter does"):
        fetch(dora.folder)


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ENDS])
def test_a_change_to_one_of_two_tied_layers_stays_in_that_one(tmp_path, fetch, targets):
    base = models.build(tmp_path / "base", tie_word_embeddings=True)
    config = lora(target_modules=targets, use_dora=True)
    model = tuned.language_model(base, tmp_path / "adapter", config)
    assert_equals_peft(fetch(tmp_path / "adapter"), model)


def test_a_missing_peft_is_named(dora, tiny, fetch, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "peft" else find(name, *rest),
    )
    with pytest.raises(LoadError, match=r"use_dora.*needs the package peft"):
        fetch(dora.folder)
    assert fetch(tiny.a).peft_folder == tiny.a


def test_several_hosts_need_a_merge_ahead_of_time(dora, fetch):
    with pytest.raises(LoadError, match=f"other hosts.*{MERGE_COMMAND}"):
        fetch(dora.folder, llm_engine="vllm", nnodes=2, tensor_parallel_degree=2)


@pytest.mark.parametrize("build", [tuned.dora, tuned.added_tokens, tuned.classifier])
async def test_a_refusal_beside_others_gives_the_command(tiny, tmp_path, local, build):
    build(tiny.base, tmp_path / "adapter")
    async with local(enable_lora="true") as service:
        with pytest.raises(RequestError, match=MERGE_COMMAND):
            await service.adapters.register("a", str(tmp_path / "adapter"))


def test_a_change_to_the_base_that_peft_cannot_repeat_is_not_merged(tiny, tmp_path, run, merges):
    folder = models.altered(tiny.a, tmp_path / "adapter", init_lora_weights="lora_ga")
    result = run("adapters", "merge", folder, "--output", tmp_path / "merged")
    assert result.code == 1 and "lora_ga" in result.err and not merges


def test_two_merges_give_the_same_weights_with_the_usual_permissions(tiny, tmp_path, run, merges):
    folder = models.altered(tiny.a, tmp_path / "adapter", init_lora_weights="pissa_niter_2")
    one, other = (tmp_path / name / "model.safetensors" for name in ("one", "other"))
    for weights in (one, other):
        assert run("adapters", "merge", folder, "--output", weights.parent).code == 0
    assert filecmp.cmp(one, other, shallow=False)
    assert one.stat().st_mode == one.with_name("config.json").stat().st_mode
