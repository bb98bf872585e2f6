"""Translates between a router's and a worker's types and protobuf."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace

from protos import worker_pb2 as pb
from transfer.pages.pool import PageCounts
from transfer.protocol.handshake import VERSIONS, Versions, common_version
from workers.api.admission import Admission
from workers.api.cache_events import CacheEvents
from workers.api.request import Finish, Output, Request, Sampling, ThinkingBudget
from workers.api.scores import PromptScores
from workers.api.status import Introduction, PeerAnswers, WorkerStatus
from workers.api.tier_status import TierStatus
from workers.api.work import Work


def encode_start(request: Request, sources: Sequence[str]) -> pb.Start:
    return pb.Start(
        id=request.id,
        prompt=request.prompt,
        max_tokens=request.max_tokens,
        sampling=pb.Sampling(**{f.name: getattr(request.sampling, f.name) for f in fields(Sampling)}),
        stop_tokens=request.stop_tokens,
        generated=request.generated,
        grammar=request.grammar,
        salt=request.salt,
        priority=request.priority,
        tenant=request.tenant,
        traceparent=request.traceparent,
        moved=request.moved,
        sources=sources,
        min_tokens=request.min_tokens,
        thinking_budget=asdict(request.thinking_budget) if request.thinking_budget else None,
        prompt_logprobs=request.prompt_logprobs,
    )


def decode_start(start: pb.Start) -> Request:
    wire = start.sampling
    sampling = Sampling(
        temperature=wire.temperature,
        top_k=wire.top_k,
        top_p=wire.top_p,
        presence_penalty=wire.presence_penalty,
        frequency_penalty=wire.frequency_penalty,
        repetition_penalty=wire.repetition_penalty,
        logit_bias=dict(wire.logit_bias),
        seed=wire.seed,
        unseeded=wire.unseeded,
        logprobs=wire.logprobs if wire.HasField("logprobs") else None,
        min_p=wire.min_p,
    )
    return Request(
        id=start.id,
        prompt=start.prompt[:],
        max_tokens=start.max_tokens,
        sampling=sampling,
        stop_tokens=start.stop_tokens[:],
        generated=start.generated[:],
        grammar=start.grammar if start.HasField("grammar") else None,
        salt=start.salt,
        priority=start.priority,
        tenant=start.tenant,
        traceparent=start.traceparent,
        moved=start.moved,
        min_tokens=start.min_tokens,
        thinking_budget=_decode_budget(start.thinking_budget) if start.HasField("thinking_budget") else None,
        prompt_logprobs=start.prompt_logprobs if start.HasField("prompt_logprobs") else None,
    )


def _decode_budget(wire: pb.ThinkingBudget) -> ThinkingBudget:
    return ThinkingBudget(wire.tokens, wire.opening, wire.closing, wire.closing_tokens[:])


def encode_step(outputs: Sequence[Output]) -> pb.Step:
    step = pb.Step()
    for output in outputs:
        wire = step.outputs.add(request_id=output.request_id, token=output.token)
        if output.finish or output.cached_tokens or output.overruled:
            wire.finish, wire.error = output.finish or "", output.error
            wire.cached_tokens, wire.overruled = output.cached_tokens, output.overruled
            if output.finish is Finish.DISCARD:
                wire.finish, wire.discard = Finish.INVALID, True
        if output.logprob is not None:
            wire.logprob = output.logprob
            wire.top_tokens.extend(token for token, _ in output.top_logprobs)
            wire.top_logprobs.extend(logprob for _, logprob in output.top_logprobs)
        if scores := output.prompt_scores:
            columns = {name: column.tobytes() for name, column in vars(scores).items()}
            wire.prompt_scores.CopyFrom(pb.PromptScores(**columns))
        if admission := output.admission:
            step.admissions.add(
                output=len(step.outputs) - 1,
                seconds=admission.seconds,
                source=admission.source,
                failed_sources=[source for source, _ in admission.failed_handoffs],
                failed_causes=[cause for _, cause in admission.failed_handoffs],
            )
    return step


def decode_step(step: pb.Step) -> list[Output]:
    outputs = []
    for wire in step.outputs:
        output = Output(wire.request_id, wire.token)
        output.cached_tokens, output.overruled = wire.cached_tokens, wire.overruled
        if finish := wire.finish:
            output.finish, output.error = Finish.DISCARD if wire.discard else Finish(finish), wire.error
            output.token = wire.token if wire.HasField("token") else None
        if wire.HasField("logprob"):
            output.logprob = wire.logprob
            output.top_logprobs = list(zip(wire.top_tokens, wire.top_logprobs, strict=True))
        if wire.HasField("prompt_scores"):
            output.prompt_scores, sent = PromptScores(), wire.prompt_scores
            output.prompt_scores.extend(sent.logprobs, sent.ranks, sent.top_tokens, sent.top_logprobs)
        outputs.append(output)
    for told in step.admissions:
        failed = list(zip(told.failed_sources, told.failed_causes, strict=True))
        outputs[told.output].admission = Admission(dict(told.seconds), told.source, failed)
    return outputs


def encode_answer(outputs: Sequence[Output]) -> bytes:
    return encode_step([replace(output, admission=None) for output in outputs]).SerializeToString()


def decode_answer(answer: bytes) -> list[Output]:
    return decode_step(pb.Step.FromString(answer))


def encode_introduction(introduction: Introduction) -> pb.Introduction:
    return pb.Introduction(**asdict(introduction))


def decode_introduction(wire: pb.Introduction) -> Introduction:
    peers = [PeerAnswers(peer.id, peer.first_answers[:]) for peer in wire.peers]
    return Introduction(peers, wire.sources[:], wire.sinks, wire.cache_epoch)


def encode_status(status: WorkerStatus) -> pb.StatusReply:
    # `asdict` would copy the events one by one.
    values = asdict(replace(status, cache=None, tier_events={}))
    values["cache"] = status.cache and vars(status.cache)
    values["tier_events"] = {name: pb.CacheEvents(**vars(each)) for name, each in status.tier_events.items()}
    return pb.StatusReply(min_version=VERSIONS.oldest, max_version=VERSIONS.newest, **values)


def decode_status(wire: pb.StatusReply) -> WorkerStatus:
    """Raises `Mismatch` for a worker with which this release shares no protocol version."""
    common_version(router=VERSIONS, worker=Versions(wire.min_version, wire.max_version))
    values = {f.name: getattr(wire, f.name) for f in fields(WorkerStatus)}
    values["pages"] = PageCounts(**{f.name: getattr(wire.pages, f.name) for f in fields(PageCounts)})
    values["work"] = Work(**{f.name: getattr(wire.work, f.name) for f in fields(Work)})
    values["first_answers"] = tuple(wire.first_answers)
    values["features"] = frozenset(wire.features)
    values["refused_features"] = frozenset(wire.refused_features)
    values["cache"] = _decode_events(wire.cache) if wire.HasField("cache") else None
    values["tiers"] = tuple(
        TierStatus(**{f.name: getattr(tier, f.name) for f in fields(TierStatus)}) for tier in wire.tiers
    )
    values["tier_events"] = {name: _decode_events(each) for name, each in wire.tier_events.items()}
    return WorkerStatus(**values)


def _decode_events(wire: pb.CacheEvents) -> CacheEvents:
    return CacheEvents(wire.cursor, wire.stored[:], wire.evicted[:], wire.reset)
