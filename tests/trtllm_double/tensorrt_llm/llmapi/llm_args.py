import types

from tensorrt_llm.versions import release


class _Base(type):
    def __getattr__(cls, name):
        if name != "from_dict" or release() >= (1, 3):
            raise AttributeError(name)
        return lambda given: types.SimpleNamespace(**given)


class DecodingBaseConfig(metaclass=_Base):
    """It has `from_dict` before 1.3. From then on, the LLM class takes the dictionary."""
