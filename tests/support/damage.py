"""Damage at rest, for torch engines in this process."""

from tests.support.waiting import until
from transfer.pages.prefix import Prefix


def cached_page(engine, tokens, plane, index):
    return engine.pins[plane].find(Prefix(tokens).hash((index + 1) * engine.layout[plane].page_tokens))


async def flip(engine, plane, page):
    """Once the page is sealed, flip the sign bit of each float32 in it, so that an answer must notice."""
    await until(lambda: not engine.seals.busy)
    data = bytearray(engine.store.gather(plane, [page]))
    data[3::4] = bytes(byte ^ 0x80 for byte in data[3::4])
    engine.store.scatter(plane, [page], bytes(data))


def hit_at_rest(engine, sequence, plane):
    """The pages of a plane that a sequence would hit, that nobody holds and whose digests have been taken."""
    paging, seals = engine._paging, engine.seals
    hit = paging.hit(sequence, len(sequence.prefix) - 1)
    batches, unfinished = seals._records[plane.name].batches, {seals._batch, *seals._sealing}
    pages = paging._found(sequence, plane, plane.span(hit), hit).values()
    return [p for p in pages if not engine.pins[plane.name].is_held(p) and batches[p] not in unfinished]


def flip_bit(store, plane, page):
    """In a float32, it is the exponent's highest."""
    data = bytearray(store.gather(plane, [page]))
    data[3] ^= 0x40
    store.scatter(plane, [page], bytes(data))
