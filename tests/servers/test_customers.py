"""examples/customers as it is shipped, on the scripted engine: natively, and under real DJL."""

import contextlib
import shutil
import sqlite3

import pytest

from tests.support import djl
from tests.support.client import ATTRIBUTES, lmi, post
from tests.support.servers import Server, eventually

ACME, GLOBEX = "example-key-of-acme", "example-key-of-globex"
SCRIPTED = "tests.support.scripted"


@pytest.fixture(scope="module", params=["native", pytest.param("djl", marks=pytest.mark.djl)])
def shop(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("customers")
    model_dir = shutil.copytree(djl.ROOT / "examples" / "customers", folder / "model")
    shutil.copytree(tiny.a, model_dir / "adapters" / "support")
    with (model_dir / "serving.properties").open("a") as file:  # a key's last value counts
        file.write(f"option.model_id={tiny.base}\noption.entryPoint={SCRIPTED}\n")
    ledger = folder / "ledger.sqlite"
    with Server(model_dir, request.param, module=SCRIPTED, env={"LEDGER": str(ledger)}) as server:
        server.ledger = ledger
        yield server


def ask(shop, key, request_id, body):
    return post(shop, body, {"X-Customer-Key": key, "X-Request-Id": request_id})


def billed(shop, request_id):
    query = "SELECT tenant, adapter, status, prompt_tokens, output_tokens FROM usage WHERE id = ?"
    with contextlib.closing(sqlite3.connect(shop.ledger)) as ledger:
        return ledger.execute(query, [request_id]).fetchall()


def test_an_unknown_key_is_refused_before_its_body_is_decoded_and_is_not_billed(shop):
    assert post(shop, lmi("hi")).status == 401
    assert ask(shop, "wrong", "stranger", b"{broken").status == 401
    assert ask(shop, ACME, "after-stranger", b"{broken").status == 400
    assert eventually(lambda: billed(shop, "after-stranger")) == [("acme", None, 400, 0, 0)]
    assert billed(shop, "stranger") == []


def test_a_key_may_come_as_a_sagemaker_custom_attribute(shop):
    assert post(shop, lmi("hi"), {ATTRIBUTES: f"x-customer-key={ACME}"}).text == "hi"


def test_another_customers_adapter_looks_like_one_that_does_not_exist(shop):
    assert ask(shop, ACME, "own", lmi("hi", adapter_id="support")).text == "11:hi"
    hidden = ask(shop, GLOBEX, "hidden", lmi("hi", adapter_id="support"))
    missing = ask(shop, GLOBEX, "missing", lmi("hi", adapter_id="nothing"))
    assert hidden.status == missing.status == 404
    assert hidden.error == missing.error.replace("nothing", "support")


def test_the_ledger_has_one_row_for_each_request_even_if_ids_repeat(shop):
    """A prompt has a token for each byte and a start token."""
    assert ask(shop, ACME, "same", lmi("hello", 3, adapter_id="support")).status == 200
    assert ask(shop, GLOBEX, "same", lmi("good day", 4, stream=True)).status == 200
    assert ask(shop, GLOBEX, "same", lmi("hey", custom_data={"fail_at": 2})).status == 500
    eventually(lambda: len(billed(shop, "same")) >= 3)
    assert billed(shop, "same") == [
        ("acme", "support", 200, 6, 3),
        ("globex", None, 200, 9, 4),
        ("globex", None, 500, 4, 2),
    ]
