"""DJL 0.34's own vLLM handlers, as entry points, with the names that vLLM has moved put back."""

import argparse
import sys


class _StoreBoolean(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None):
        setattr(namespace, self.dest, values.lower() == "true")


def restore_names():
    import vllm.utils
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.utils.counter import AtomicCounter

    vllm.utils.AtomicCounter = AtomicCounter
    vllm.utils.FlexibleArgumentParser = FlexibleArgumentParser
    vllm.utils.StoreBoolean = _StoreBoolean


def rolling_handler():
    restore_names()
    from djl_python import huggingface
    from djl_python.rolling_batch.vllm_rolling_batch import VLLMRollingBatch

    VLLMRollingBatch.get_tokenizer = lambda self: self.engine.tokenizer
    return huggingface.handle


if __name__ in sys.argv:
    handle = rolling_handler()
    register_adapter = sys.modules["djl_python.huggingface"].register_adapter
