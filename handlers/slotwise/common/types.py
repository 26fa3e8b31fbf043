"""Types that every folder uses."""

import enum
from typing import Any

Json = dict[str, Any]


class StrEnum(str, enum.Enum):
    """Stands in for `enum.StrEnum`, which Python 3.10 lacks."""

    __str__ = str.__str__
