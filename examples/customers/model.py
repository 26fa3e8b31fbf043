"""Lets only known customers call, and writes what each request used to a SQLite ledger.

customers.json maps the SHA-256 of each key to a tenant and its adapters, where "" is the base
model. Its two keys are example-key-of-acme and example-key-of-globex, so replace them. A plain hash
is enough for a long random key, but not for a password that a person chose.

The variable LEDGER names the database's file. A container's own disk goes with the container.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import sqlite3
from collections.abc import Mapping
from pathlib import Path

import slotwise

CUSTOMERS = json.loads(Path(__file__).with_name("customers.json").read_text())
LEDGER = os.environ.get("LEDGER", "ledger.sqlite")

# A caller may choose its request's id, so the id cannot be the table's key.
CREATE = """
CREATE TABLE IF NOT EXISTS usage (
    id TEXT, tenant TEXT, adapter TEXT, status INTEGER,
    prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    ended_at TEXT DEFAULT CURRENT_TIMESTAMP
)
"""
INSERT = """
INSERT INTO usage (id, tenant, adapter, status, prompt_tokens, cached_tokens, output_tokens)
VALUES (:id, :tenant, :adapter, :status, :prompt_tokens, :cached_tokens, :output_tokens)
"""


def write(statement: str, values: Mapping[str, object]) -> None:
    with contextlib.closing(sqlite3.connect(LEDGER)) as ledger:
        ledger.execute(statement, values)
        ledger.commit()


write(CREATE, {})  # now, so that a ledger which cannot be written fails the load


@slotwise.on_caller
def identify(headers: Mapping[str, str]) -> slotwise.Caller:
    key = headers.get("x-customer-key", "")
    customer = CUSTOMERS.get(hashlib.sha256(key.encode()).hexdigest())
    if customer is None:
        raise slotwise.Refuse(401, "unknown key")
    return slotwise.Caller(tenant=customer["tenant"], adapters=customer["adapters"])


@slotwise.on_finish
def bill(usage: slotwise.Usage) -> None:
    if usage.tenant is not None:  # a caller with an unknown key has no bill
        write(INSERT, dataclasses.asdict(usage))
