"""Settings that may differ for each tenant, written as `8` or as `gold=32, (base)=4, *=8`."""

from dataclasses import dataclass

BASE_TENANT = "(base)"  # the tenant of requests that name no adapter
UNKNOWN_TENANT = "(unknown)"  # of requests that have not been read far enough to tell


@dataclass(frozen=True, slots=True)
class PerTenant:
    named: dict[str, float]
    others: float

    @classmethod
    def parse(cls, text: str | None, default: float) -> "PerTenant":
        named = {}
        for item in filter(str.strip, (text or "").split(",")):
            name, _, number = item.rpartition("=")
            try:
                value = float(number)
            except ValueError:
                value = 0
            if not 0 < value < 1e9:
                raise ValueError(f"{item.strip()} is not NAME=NUMBER with a number above 0")
            named[name.strip() or "*"] = value
        return cls(named, named.pop("*", default))

    def of(self, tenant: str) -> float:
        return self.named.get(tenant, self.others)
