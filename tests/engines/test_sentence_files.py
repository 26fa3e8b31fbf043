"""What sentence-transformers' files may hold. Whatever else they hold stops the load by name."""

import json
import shutil

import pytest

from slotwise.common.errors import LoadError
from tests.support import sentence_models as built
from tests.support.deployments import deploy

pytestmark = pytest.mark.slow
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    folder = tmp_path_factory.mktemp("sentence")
    layers = [Pooling(64), Dense(64, 8), Normalize()]
    built.embedder(built.bert(folder / "base"), folder / "saved", layers)
    return folder / "saved"


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


async def refusal(model):
    with pytest.raises(LoadError) as caught:
        async with deploy(model.parent / "served", "torch", model, {}, task="embed"):
            pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *((name, "invented", 1) for name in (MODEL, TRANSFORMER, POOLING, DENSE)),
        ("3_Normalize/config.json", "invented", 1),
        (MODEL, "model_type", "SparseEncoder"),
        (MODEL, "default_prompt_name", "absent"),
        (MODEL, "truncate_dim", 0),
        (TRANSFORMER, "transformer_task", "fill-mask"),
        (TRANSFORMER, "model_args", {"add_pooling_layer": False}),
        (TRANSFORMER, "processing_kwargs", {"text": {"max_length": 9}}),
        (TRANSFORMER, "modality_config", {"image": {"method": "forward"}}),
        (TRANSFORMER, "query_length", 32),
        (POOLING, "pooling_mode", "median"),
        (DENSE, "module_input_name", "token_embeddings"),
        (DENSE, "activation_function", "their_package.Tanh"),
    ],
)
async def test_a_key_that_is_not_applied(model, name, key, value):
    built.change_json(model / name, **{key: value})
    message = await refusal(model)
    assert name in message and key in message


async def test_a_transformers_config_under_an_older_name(model):
    built.change_json(model / TRANSFORMER, invented=1)
    (model / TRANSFORMER).rename(model / "sentence_roberta_config.json")
    assert "sentence_roberta_config.json has invented" in await refusal(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda modules: modules[1].update(type="custom.Pooling"), "the module custom.Pooling"),
        (lambda modules: modules[0].update(kwargs=["task"]), "kwargs"),
        (lambda modules: modules[0].update(path="0_Transformer"), "0_Transformer"),
        (lambda modules: modules[2].update(name="1"), "two modules with the name"),
        (lambda modules: modules.insert(1, modules.pop()), "[Transformer, Normalize, Pooling"),
        (lambda modules: modules.pop(1), "[Transformer, Dense, Normalize]"),
    ],
)
async def test_modules_that_are_not_applied(model, change, message):
    modules = json.loads((model / "modules.json").read_text())
    change(modules)
    (model / "modules.json").write_text(json.dumps(modules))
    assert message in await refusal(model)


@pytest.mark.parametrize("name", ["modules.json", POOLING, DENSE, "2_Dense/model.safetensors"])
async def test_a_file_that_was_left_out_of_a_copy(model, name):
    (model / name).unlink()
    assert "copy the whole model" in await refusal(model)


def test_the_search_knows_every_argument_of_the_librarys_constructors():
    from tests.fuzz import sentence_models as search

    found = {name for kind in search.CLASSES for name in search.parameters(kind)}
    assert found == {*search.COMMON, *search.RARE, *search.NOT_DRAWN}


async def test_a_short_search_finds_no_wrong_result(tmp_path):
    from tests.fuzz.sentence_models import search

    outcomes = await search(tmp_path, seed=1, examples=40)
    assert outcomes["served"] >= 20 and outcomes["refused"]
