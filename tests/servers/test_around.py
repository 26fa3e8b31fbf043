"""What frameworks expect around the generating routes, on the native host."""

import json
from urllib.parse import unquote

import anthropic
import boto3
import botocore.config
import openai
import pytest

from tests.servers.conftest import new_server, on
from tests.support import models
from tests.support.agents import QUESTION
from tests.support.client import lmi, parse_lines, post

native = on("native-async-scripted")


@native
def test_one_model_and_the_tokenizer(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert client.models.retrieve("a").parent == "lmi"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/none")
    ids = models.ids_of("Grüße" * 100)
    tokens = post(server, {"prompt": "Grüße" * 100}, path="/tokenize").json
    assert (tokens["tokens"], tokens["count"], tokens["max_model_len"]) == (ids, len(ids), 512)
    assert post(server, {"messages": QUESTION}, path="/tokenize").json["tokens"] == list(b"Rain?")
    assert post(server, {"tokens": ids[:8]}, path="/detokenize").json == {"prompt": "<s>Grüße"}
    assert "in tokens" in post(server, {"tokens": [-1]}, path="/detokenize").error


def runtime_of(server):
    return boto3.client(
        "sagemaker-runtime",
        endpoint_url=server.url,
        region_name="us-east-1",
        aws_access_key_id="any",
        aws_secret_access_key="any",
        config=botocore.config.Config(proxies={}),
    )


def test_a_component_is_looked_for_in_the_store(tiny, tmp_path):
    models.altered(tiny.b, tmp_path / "store" / "stored")
    where = (tmp_path / "model", "native", "async", "scripted")
    with new_server(tiny, *where, adapter_store=tmp_path / "store") as server:
        reply = runtime_of(server).invoke_endpoint(
            EndpointName="e",
            InferenceComponentName="stored",
            ContentType="application/json",
            Body=json.dumps(lmi("Hi")),
        )
        assert json.load(reply["Body"])["generated_text"] == "22:Hi"


@native
def test_boto3_needs_only_the_endpoint_url(server):
    runtime = runtime_of(server)

    def call(body, **more):
        return {
            "EndpointName": "e",
            "ContentType": "application/json",
            "Body": json.dumps(body),
            **more,
        }

    whole = runtime.invoke_endpoint(**call(lmi("Hi"), InferenceComponentName="a", InferenceId="7"))
    assert json.load(whole["Body"])["generated_text"] == "11:Hi"
    assert whole["CustomAttributes"].startswith("request_id=7;adapter=a;adapter_version=")
    with pytest.raises(runtime.exceptions.ModelError) as failure:
        runtime.invoke_endpoint(**call(lmi("Hi"), InferenceComponentName="misspelt"))
    assert failure.value.response["OriginalStatusCode"] == 404
    for streams in (True, False):
        body = lmi("Grüße", stream=streams)
        reply = runtime.invoke_endpoint_with_response_stream(
            **call(body, InferenceComponentName="lmi")
        )
        data = b"".join(event["PayloadPart"]["Bytes"] for event in reply["Body"])
        assert parse_lines(data.decode().splitlines())[-1]["generated_text"] == "Grüße"
        assert reply["ContentType"] == ("application/jsonlines" if streams else "application/json")
    for invoke in (runtime.invoke_endpoint, runtime.invoke_endpoint_with_response_stream):
        with pytest.raises(runtime.exceptions.ModelError) as failure:
            invoke(**call(lmi("Hi", top_p=7)))
        assert failure.value.response["OriginalStatusCode"] == 400
        assert "top_p" in failure.value.response["OriginalMessage"]


@native
def test_a_long_id_is_cut_between_characters(server):
    for start in ("", "a", "ab", "abc", "abcd", "abcde", "abcdef", "abcdefg"):
        given = start + "日本語" * 14
        returned = post(server, {"inputs": "a", "request_id": given}).attributes["request_id"]
        assert given.startswith(unquote(returned, errors="strict")) and 247 < len(returned) <= 256


def test_anthropics_key_and_listed_origins(tiny, tmp_path):
    options = {"api_key": "secret", "allowed_origins": "https://app.example"}
    with new_server(tiny, tmp_path, "native", "async", "scripted", **options) as server:
        client = anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0)
        assert client.messages.count_tokens(model="lmi", messages=QUESTION).input_tokens == 5
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client.with_options(api_key="x").messages.create(
                model="", messages=QUESTION, max_tokens=1
            )
        asks = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        for origin, allowed in (("https://app.example",) * 2, ("https://other.example", None)):
            preflight = server.http.options("/v1/messages", headers={"Origin": origin, **asks})
            refused = post(server, lmi("Hi"), {"Origin": origin})
            assert preflight.headers.get("access-control-allow-origin") == allowed
            assert (refused.status, refused.headers.get("access-control-allow-origin")) == (
                401,
                allowed,
            )
