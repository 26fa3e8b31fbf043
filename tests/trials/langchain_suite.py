"""LangChain's standard tests of a chat model. `conformance.py` runs them in their environment."""

import os

import openai
import pytest
from langchain_openai import ChatOpenAI
from langchain_tests.integration_tests import ChatModelIntegrationTests


class TestSlotwise(ChatModelIntegrationTests):
    chat_model_class = ChatOpenAI
    supports_json_mode = True
    supports_model_override = False  # there is one model

    @property
    def chat_model_params(self):
        return {
            "base_url": os.environ["SLOTWISE_URL"],
            "api_key": "made-up-key",
            "model": "lmi",
            "temperature": 0,
            # Without it the model repeats itself in the joke that the structured tests ask for,
            # and never ends the string. transformers continues that string in the same way.
            "frequency_penalty": 0.5,
            "max_tokens": 256,
            "stream_usage": True,
        }

    @pytest.mark.xfail(
        reason="The model does not end a string, in transformers under the same grammar too.",
        raises=openai.LengthFinishReasonError,
        strict=True,
    )
    def test_structured_output_optional_param(self, model):
        super().test_structured_output_optional_param(model)
