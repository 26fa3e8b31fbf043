"""Turns a request into work for the engine. Nothing refuses a request after this."""

from collections import abc
from dataclasses import dataclass, replace

from slotwise.admission.constraint_guard import ConstraintGuard, check_references
from slotwise.admission.generation import Admitted, GenerationAdmission
from slotwise.admission.identities import Identities
from slotwise.admission.pictures import decode_pictures, open_pictures
from slotwise.admission.pooling import PoolAdmission, Pooled
from slotwise.chat.call_check import CallChecker
from slotwise.common.turns import give_way
from slotwise.protocol.chat import Conversation, MediaKind, MediaPart
from slotwise.protocol.dialect import Renderer, Request
from slotwise.protocol.engine import Engine, Sequence
from slotwise.protocol.jobs import GenerateJob, PoolJob, TokenizeJob
from slotwise.scheduling.pool import INLINE_BYTES, FairPool
from slotwise.settings.model import Settings
from slotwise.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Work:
    """An admitted request. It keeps nothing of the body but the prompts."""

    tenant: str
    renderer: Renderer
    parts: abc.Sequence[Admitted | Pooled]
    size: int  # of the body


def _pictures(job: GenerateJob) -> list[MediaPart]:
    return [part for part in job.media if part.kind is MediaKind.IMAGE]


class Admission:
    def __init__(self, engine: Engine, settings: Settings, pool: FairPool) -> None:
        self._engine, self._pool, self._max_pixels = engine, pool, settings.max_media_pixels
        self.vocabulary = Vocabulary(engine.info.tokenizer)
        identities = Identities(settings.share_prefix_cache)
        self._generation = GenerationAdmission(engine, settings, self.vocabulary, identities)
        self._pooling = PoolAdmission(engine.info, identities)
        self.guard = ConstraintGuard(engine.info.constraint_libraries, pool)
        self.call_checker = CallChecker(self._generation.encode_text)

    def close(self) -> None:
        self.guard.close()
        self.call_checker.close()
        self._generation.close()

    async def admit(self, request: Request) -> Work:
        job, tenant = request.job, request.tenant
        parts: abc.Sequence[Admitted | Pooled]
        lane = self._pool.sized(await self._size(request))
        if isinstance(job, PoolJob):
            parts = await lane.run(tenant, self._pooling.admit, request, job)
        elif request.size <= INLINE_BYTES and not isinstance(job.prompts[0], Conversation):
            parts = self._build(request, job)
        else:
            parts = await lane.run(tenant, self._build, request, job)
        # The sequences of one prompt differ only in their seeds.
        sequences = [
            each.to_check if isinstance(each, Admitted) else each.sequence
            for each in {part.prompt_index: part for part in parts}.values()
        ]
        if constraint := sequences[0].constraint:
            await self.guard.check(constraint, tenant)
        rules = parts[0].call_rules.values() if isinstance(parts[0], Admitted) else ()
        for rule in rules:
            await self.guard.check(rule, tenant)
        # An engine is not asked about schemas here, since an agent sends dozens at every turn.
        grammars = [rule for rule in rules if rule.kind != "json"]
        sequences += [replace(sequences[0], constraint=grammar) for grammar in grammars]
        if constraint or grammars or sequences[0].embeds:
            await lane.run(tenant, self._check, sequences)
        else:
            self._check(sequences)
        return Work(tenant, request.renderer, parts, request.size)

    async def tokenize(self, request: Request, job: TokenizeJob) -> bytes:
        def answer() -> bytes:
            decode_pictures(_pictures(job))
            return request.renderer.end([self._generation.tokenize(job, request.adapters[0])])

        return await self._pool.sized(await self._size(request)).run(request.tenant, answer)

    async def _size(self, request: Request) -> int:
        """Estimate the work. A picture's file says little about its pixels."""
        if isinstance(request.job, PoolJob) or not (pictures := _pictures(request.job)):
            return request.size
        lane = self._pool.sized(request.size)
        pixels = await lane.run(request.tenant, open_pictures, pictures, self._max_pixels)
        return request.size + pixels

    def _build(self, request: Request, job: GenerateJob) -> list[Admitted]:
        decode_pictures(_pictures(job))
        admitted = self._generation.admit(request, job)
        for constraint in (admitted[0].to_check.constraint, *admitted[0].call_rules.values()):
            if constraint:
                check_references(constraint)
        return admitted

    def _check(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            give_way()
            self._engine.check(sequence)
