"""LangChain's standard tests of a chat model. `conformance.py` runs them in their environment."""

import os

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
            "max_tokens": 512,
            "stream_usage": True,
        }
