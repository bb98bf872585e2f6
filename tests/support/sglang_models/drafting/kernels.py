"""What SGLang would import from a CPU build of `sgl_kernel`. Each writes its results in place."""

import torch


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _):
    parts = slots.split((ends - starts).tolist())
    for row, start, part in zip(rows.tolist(), starts.tolist(), parts, strict=True):
        table[row, start : start + len(part)] = part


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, _):
    found = torch.cat([table[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)])
    slots[: len(found)] = found


def assign_draft_cache_locs_contiguous_cpu(rows, table, lengths, slots, width, _, steps):
    assign_extend_cache_locs_cpu(rows, table, lengths, lengths + steps, slots, width)


def fill_bonus_tokens_cpu(accepted, counts, bonus, stride):
    bonus[:] = accepted.reshape(-1)[torch.arange(len(counts)) * stride + counts - 1]


def sgl_build_tree_kernel_efficient_cpu(parents, scores, lengths, mask, positions, index, children, *_):
    places = torch.arange(index.shape[1])
    positions[:] = (lengths[:, None] + places).flatten()
    index[:] = torch.arange(index.numel()).view_as(index)
    children[:, :-1] = places[1:]


def sgl_verify_tree_greedy_cpu(
    predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_
):
    accept_token_num[:] = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    predicts[: target_predict.numel()] = target_predict.flatten()
    accepted = torch.arange(candidates.shape[1]) <= accept_token_num[:, None]
    accept_index[:] = retrive_index.where(accepted, -1)


def copy_all_layer_kv_cache_cpu(addresses, strides, targets, sources):
    assert torch.equal(targets, sources), "a chain's accepted drafts are in place"
