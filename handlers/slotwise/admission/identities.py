"""The names by which an engine tells sequences, and tenants' cached prompts, apart."""

import hashlib
import itertools
import uuid

from slotwise.common.context import RequestContext
from slotwise.common.logs import label


class Identities:
    def __init__(self, shares_cache: bool) -> None:
        self._shares_cache = shares_cache
        self._prefix, self._numbers = uuid.uuid4().hex[:6], itertools.count()

    def new_key(self, context: RequestContext) -> str:
        return f"{label(context.id)}-{self._prefix}{next(self._numbers):x}"

    def cache_salt(self, context: RequestContext, given: str | None) -> str | None:
        """A tenant that has no name is its alias or its adapter, whose cache engines keep apart.

        The caller's own salt is hashed too, so that it can never equal another tenant's.
        """
        tenant = None if self._shares_cache else context.tenant or context.alias
        if not (tenant or given):
            return None
        return hashlib.sha256(ascii((tenant, given or None)).encode()).hexdigest()
