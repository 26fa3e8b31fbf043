"""The Hypothesis settings that every search shares."""

import hypothesis


def seeded(seed, examples):
    """Try this many examples from this seed. None is shrunk, since the engine may have died."""
    settings = hypothesis.settings(
        max_examples=examples, derandomize=False, phases=[hypothesis.Phase.generate]
    )
    return lambda test: hypothesis.seed(seed)(settings(test))
