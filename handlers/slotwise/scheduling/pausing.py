"""Chooses the sequences to pause, so that long ones do not keep a tenant that is owed service out.

A tenant is owed a place by one whose counter is higher, if that one would still have the larger
share of the batch without it. A tenant that has nothing in the batch is owed one in any case.

A pause costs a new prefill. So a sequence that has been paused runs long enough to repay that
before it is paused again, and so does one whose tenant has no more than its share.
"""

from collections import abc, defaultdict

from slotwise.adapters.registration import Registration
from slotwise.scheduling.tenants import Tenant
from slotwise.scheduling.tickets import Place

_REPAYING_TOKENS, _REPAYING_SHARE = 32, 4  # at least so many, and that fraction of its length
# With room in the batch, a sequence that has no token after this long probably lacks KV cache.
PATIENCE_SECONDS = 2.0


def _has_repaid(place: Place) -> bool:
    return place.tokens >= max(_REPAYING_TOKENS, place.ticket.run.length // _REPAYING_SHARE)


def for_a_place(
    places: abc.Collection[Place], waiting: abc.Iterable[Tenant], batch_size: int, overdue: float
) -> list[Place]:
    """`waiting` are the tenants that lack only a place. A start before `overdue` is late."""
    generating: defaultdict[Tenant, list[Place]] = defaultdict(list)
    queued: defaultdict[Tenant, list[Place]] = defaultdict(list)
    for place in places:
        (generating if place.tokens else queued)[place.line.tenant].append(place)
    wanting = {*waiting, *queued}
    if sum(map(len, generating.values())) < batch_size:
        wanting = {tenant for tenant in queued if queued[tenant][0].began < overdue}
    if not wanting:
        return []
    owed = min(wanting, key=lambda tenant: tenant.counter)
    share = len(generating.get(owed, ()))
    for ahead in sorted(generating, key=lambda tenant: -tenant.counter):
        if ahead.counter <= owed.counter:
            break
        has_more = (len(generating[ahead]) - 1) / ahead.weight >= (share + 1) / owed.weight
        if share and not has_more:
            continue
        pausable = [
            place
            for place in generating[ahead]
            if place.ticket.run.is_resumable
            and (_has_repaid(place) or (has_more and place.ticket.places == 1))
        ]
        if pausable:
            cheapest = min(pausable, key=lambda place: place.ticket.run.length)
            return [*_in_the_way(queued, owed, ahead), cheapest]
    return []


def _in_the_way(queued: dict[Tenant, list[Place]], owed: Tenant, ahead: Tenant) -> list[Place]:
    """List those in the engine's queue that would take the freed place. Each has lost nothing."""
    positions = [place.ticket.run.sequence.queue_position for place in queued.get(owed, ())]
    return [
        place
        for place in queued.get(ahead, ())
        if not positions or place.ticket.run.sequence.queue_position < min(positions)
    ]


def for_an_adapter(
    places: abc.Collection[Place], draining: Registration, owed: Tenant
) -> list[Place]:
    """Return every sequence of the adapter that is to make room, or else none."""
    own = [place for place in places if place.line.entry is draining]
    for place in own:
        if place.line.tenant.counter <= owed.counter:
            return []
        if place.tokens and not (place.ticket.run.is_resumable and _has_repaid(place)):
            return []
    return own if any(place.tokens for place in own) else []
