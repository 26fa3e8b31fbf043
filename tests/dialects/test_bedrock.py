"""The expected bodies are those of LMI's 3p formatters."""

STREAM = {"X-Amzn-SageMaker-Forwarded-Api": "InvokeEndpointWithResponseStream"}
BODY = {"prompt": "Hi", "max_gen_len": 2, "custom_data": {"say": "abc"}}


def body(text, prompt_tokens, tokens, reason):
    counts = {"prompt_token_count": prompt_tokens, "generation_token_count": tokens}
    return {"generation": text, **counts, "stop_reason": reason}


async def test_a_whole_reply_and_the_defaults(local):
    async with local(bedrock_compat="true") as service:
        answer = await service.ask(BODY)
        await service.ask({"prompt": "Hi", "temperature": 0})
        assert "choices" in (await service.ask({"prompt": "Hi"}, route="/v1/completions")).json
    assert answer.json == {
        "body": body("Hiab", 3, 2, "length"),
        "metering": {"inputTokenCount": 3, "outputTokenCount": 2},
        "content_type": "application/json",
    }
    usual, greedy, _ = (sequence.sampling for sequence in service.engine.sequences)
    assert (usual.temperature, usual.top_p, greedy.temperature) == (0.5, 0.9, 0)


async def test_a_stream(local):
    async with local(bedrock_compat="true") as service:
        records = (await service.ask(BODY, STREAM)).records
    kind = {"content_type": "application/jsonlines"}
    first = {"outputTokenCount": 1, "inputTokenCount": 3}
    assert records == [
        {"body": body("a", 3, 1, None), "metering": first, **kind},
        {"body": body("b", None, 2, "length"), "metering": {"outputTokenCount": 2}, **kind},
    ]
