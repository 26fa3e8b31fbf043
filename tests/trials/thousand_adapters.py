"""A thousand adapters in a store, served through eight places: part of `make soak`."""

import random
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

from tests.servers.conftest import new_server
from tests.support import models
from tests.support.client import lmi, post
from tests.support.s3 import archive
from tests.trials.soak import megabytes

ADAPTERS, CACHED, ROUNDS, REQUESTS_A_ROUND, TOKENS = 1000, 64, 5, 600, 4


@pytest.fixture(scope="module")
def references(tiny, bucket, tmp_path_factory):
    """Put the adapters into the bucket, and return the tokens that peft gives for each."""
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    folder, ids, tokens = tmp_path_factory.mktemp("one"), torch.tensor([models.ids_of("Hi")]), []
    for index in range(ADAPTERS):
        torch.manual_seed(index)
        for name, weight in model.named_parameters():
            if ".lora_" in name:
                weight.data.normal_(std=0.2)
        model.eval().save_pretrained(folder)
        bucket.put(f"store/t{index}.tar.gz", archive(folder))
        output = model.generate(input_ids=ids, max_new_tokens=TOKENS, pad_token_id=models.EOS)
        tokens.append(output[0, ids.shape[1] :].tolist())
    assert len(set(map(tuple, tokens))) > 0.9 * ADAPTERS
    return tokens


def disk_bytes(server):
    return sum(file.stat().st_size for file in server.scratch.glob("slotwise-*/*/*/*"))


@pytest.mark.timeout(0)
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_each_equals_peft_with_flat_memory_and_disk(tiny, tmp_path, references, engine, capsys):
    chance, sizes = random.Random(0), []
    popularity = [1 / rank for rank in range(1, ADAPTERS + 1)]
    options = {"adapter_store": "s3://tenants/store/", "adapter_store_max_adapters": CACHED}
    options.update(adapters={}, max_loras=8)
    with (
        new_server(tiny, tmp_path, "native", "async", engine, **options) as server,
        ThreadPoolExecutor(16) as pool,
    ):

        def check(index):
            assert post(server, lmi("Hi", TOKENS, adapter_id=f"t{index}")).ids == references[index]

        for part in range(ROUNDS):
            # Every adapter is asked for at least once.
            indices = [*chance.choices(range(ADAPTERS), popularity, k=REQUESTS_A_ROUND)]
            indices += range(part, ADAPTERS, ROUNDS)
            chance.shuffle(indices)
            list(pool.map(check, indices))
            sizes.append((megabytes(server), disk_bytes(server)))
    with capsys.disabled():
        print(f"\n{engine}: memory in MB and disk in bytes after each round: {sizes}")
    memory, disk = zip(*sizes, strict=True)
    assert memory[-1] < 1.05 * memory[1] and 0 < max(disk) < 1.3 * disk[0]
