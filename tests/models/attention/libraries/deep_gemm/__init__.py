"""DeepGEMM's scores for a sparse-attention indexer, by SGLang's own plain-torch versions."""

import torch


def get_num_sms():
    return torch.cuda.get_device_properties().multi_processor_count


def get_paged_mqa_logits_metadata(lengths, page_size, sms, **_):
    return lengths.new_zeros(sms + 1, 2)


def fp8_mqa_logits(q, kv, weights, starts, ends, clean_logits=False, **_):
    from sglang.srt.layers.attention.dsa.utils import _fp8_mqa_logits_torch

    logits = _fp8_mqa_logits_torch(q, kv, weights, starts, ends)
    keys = torch.arange(logits.shape[1], device=q.device)
    outside = (keys < starts[:, None]) | (keys >= ends[:, None])
    return logits.masked_fill_(outside, -torch.inf) if clean_logits else logits


def fp8_paged_mqa_logits(q, cache, weights, lengths, pages, *given, **options):
    from sglang.srt.layers.attention.dsa.utils import _fp8_paged_mqa_logits_torch

    # SGLang's version reads every listed page, and past a row's length the list may hold anything.
    starts = cache.shape[1] * torch.arange(pages.shape[1], device=pages.device)
    pages = pages.masked_fill(starts >= lengths.view(len(pages), 1), 0)
    logits = _fp8_paged_mqa_logits_torch(q, cache, weights, lengths, pages, *given, **options)
    return logits.contiguous()
