"""It finds each entry by the pools' own means, and uses nothing that SGLang registers for a transfer."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.mem_cache import deepseek_v4_memory_pool as pools

from tests.support.sglang_models.v4 import CROWDING, VOCABULARY, WRONG, next_token, prefix_keys

PAGE, WINDOW, DRAFT_LAYERS, DRAFTS = 256, 128, 3, 6
_NOISE = np.random.default_rng(0).integers(2**32, size=1 << 14, dtype=np.uint32) | np.uint32(1)


def _bytes(tensor):
    return tensor.view(torch.uint8).numpy()


def _entries(buffer, per_page):
    """`[page, entry, bytes]`. Whatever the order within a page, these cover all of it but a few bytes."""
    rows = _bytes(buffer)
    width = rows.shape[1] // per_page
    return rows[:, : per_page * width].reshape(len(rows), per_page, width)


def _content(keys, number, width):
    return ((keys + np.uint32(number * 7919))[:, None] * _NOISE[:width] >> 24).astype(np.uint8)


def _draft_pool(target):
    """DSpark's: three layers with only a window, and a mark for each request."""
    with mock.patch.object(pools, "is_dspark_spec", return_value=True):
        draft = pools.DeepSeekV4TokenToKVPool(
            max_num_reqs=target.max_num_reqs,
            num_req_slots=target.num_req_slots,
            swa_size=target.swa_size,
            c4_size=0,
            c128_size=0,
            c4_state_pool_size=0,
            c128_state_pool_size=0,
            page_size=PAGE,
            swa_page_size=PAGE,
            dtype=target.dtype,
            c4_state_dtype=torch.float32,
            c128_state_dtype=torch.float32,
            qk_nope_head_dim=448,
            qk_rope_head_dim=64,
            indexer_head_dim=128,
            layer_num=DRAFT_LAYERS,
            device="cpu",
            enable_memory_saver=False,
            compression_ratios=[0] * DRAFT_LAYERS,
            is_draft_worker=True,
        )
    draft.register_mapping(target.full_to_swa_index_mapping)
    return draft


def _start(mark):
    """What EAGLE's and MTP's first drafts start from: probabilities, tokens and a hidden state."""
    values = torch.arange(16) + mark % 1000
    return values / 2000, values, -values.float()


def _carry_the_drafters_start():
    from sglang.srt.disaggregation.decode import DecodeTransferQueue
    from sglang.srt.disaggregation.utils import MetadataBuffers

    store, commit = MetadataBuffers.set_buf, DecodeTransferQueue._commit_transfer_to_req

    def add_and_store(buffers, native):
        native.output_topk_p, native.output_topk_index, native.hidden_states_tensor = _start(native.mark)
        store(buffers, native)

    def note_and_commit(queue, entry):
        entry.req.start = queue.metadata_buffers.get_buf(entry.metadata_buffer_index)[9:12]
        commit(queue, entry)

    MetadataBuffers.set_buf, DecodeTransferQueue._commit_transfer_to_req = add_and_store, note_and_commit


def _limit_room():
    from sglang.srt.managers.schedule_batch import ScheduleBatch

    fits = ScheduleBatch.check_decode_mem

    def fits_one(batch, selected_indices=None, **more):
        chosen = range(len(batch.reqs)) if selected_indices is None else selected_indices
        crowding = sum(batch.reqs[at].origin_input_ids[0] == CROWDING for at in chosen)
        return crowding < 2 and fits(batch, selected_indices, **more)

    ScheduleBatch.check_decode_mem = fits_one


class DeepseekV4ForCausalLM(torch.nn.Module):
    def __init__(self, config, **_):
        from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.mem_cache import kv_cache_configurator
        from sglang.srt.platforms import current_platform

        super().__init__()
        self.config = config
        ATTENTION_BACKENDS["dsv4"] = ATTENTION_BACKENDS["torch_native"]
        # SGLang refuses FP8 on a CPU for the sake of kernels that this does not run.
        kv_cache_configurator.current_platform = mock.Mock(wraps=current_platform, is_cpu=lambda: False)
        # With a drafter, the compressors' rings are twice as long.
        ring_size = pools.get_compress_state_ring_size
        pools.get_compress_state_ring_size = lambda ratio, _=0: ring_size(ratio, DRAFTS)
        _carry_the_drafters_start()
        _limit_room()
        register, run_batch = Scheduler.init_disaggregation, Scheduler.run_batch

        def register_with_a_drafter(scheduler):
            self.pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
            self.draft, self.table = _draft_pool(self.pool), scheduler.req_to_token_pool.req_to_token
            with mock.patch.object(
                scheduler, "draft_worker", SimpleNamespace(primary_draft_kv_pool=self.draft)
            ):
                register(scheduler)

        def note_and_run(scheduler, batch, *rest):
            self.batch = batch
            return run_batch(scheduler, batch, *rest)

        Scheduler.init_disaggregation, Scheduler.run_batch = register_with_a_drafter, note_and_run

    def load_weights(self, weights):
        pass

    def forward(self, input_ids, positions, forward_batch, **_):
        logits, extends = (
            torch.zeros(len(self.batch.reqs), VOCABULARY),
            forward_batch.forward_mode.is_extend(),
        )
        for row, (native, end) in enumerate(
            zip(self.batch.reqs, forward_batch.seq_lens.tolist(), strict=True)
        ):
            tokens, slot = [*native.origin_input_ids, *native.output_ids][:end], native.kv.req_pool_idx
            start, keys = self.batch.prefix_lens[row] if extends else end - 1, prefix_keys(tokens)
            mark = int(keys[: len(native.origin_input_ids)][-1])
            if extends:
                self.draft.swa_valid_from[slot] = native.mark = mark
            elif self.draft.swa_valid_from[slot] != mark or not all(
                map(torch.equal, native.start, _start(mark))
            ):
                native.saw_wrong_bytes = True
            for number, (memory, places, positions) in enumerate(self._places(slot, 0, start)):
                if not np.array_equal(memory[places], _content(keys[positions], number, memory.shape[-1])):
                    native.saw_wrong_bytes = True
            for number, (memory, places, positions) in enumerate(
                self._places(slot, start, end, written=True)
            ):
                memory[places] = _content(keys[positions], number, memory.shape[-1])
            logits[row, WRONG if hasattr(native, "saw_wrong_bytes") else next_token(tokens)] = 1
        return LogitsProcessorOutput(next_token_logits=logits)

    def _places(self, slot, start, end, written=False):
        """For each buffer: its memory, where entries lie in it, and their tokens' positions.

        They are those that a step after `end` tokens reads, or all that one from `start` to `end` writes.
        """
        pool, positions = self.pool, np.arange(start, end)
        full = self.table[slot, start:end].long()
        window = pool.translate_loc_from_full_to_swa(full)
        compressed = [(ratio, each.kv_buffer) for ratio, each in pool.kv_pools.items() if each]
        compressed += [(ratio, each.index_k_with_scale_buffer) for ratio, each in pool.index_pools.items()]
        for ratio, buffers in compressed:
            live = positions % ratio == ratio - 1
            places = np.divmod(full.numpy()[live] // ratio, PAGE // ratio)
            yield from ((_entries(buffer, PAGE // ratio), places, positions[live]) for buffer in buffers)
        live = written | (positions >= end - WINDOW + 1)
        for buffer in (*pool.swa_kv_pool.kv_buffer, *self.draft.swa_kv_pool.kv_buffer):
            yield _entries(buffer, PAGE), np.divmod(window.numpy()[live], PAGE), positions[live]
        for state in filter(None, (*pool.compress_state_pools, *pool.indexer_compress_state_pools)):
            if state.request_scoped:
                live = positions >= end - end % state.ratio
                at = state.translate_from_req_position_to_state_loc(
                    torch.tensor(slot), torch.tensor(positions)
                )
            else:
                # The unfinished group and the one before. A prefix hit reads those at the end of a page.
                live = (positions >= end - end % 4 - 4) | (written & (positions % PAGE >= PAGE - 4))
                at = state.translate_from_swa_loc_to_state_loc(window)
            yield _bytes(state.kv_score_buffer.kv_score), at.numpy()[live], positions[live]


EntryClass = DeepseekV4ForCausalLM
