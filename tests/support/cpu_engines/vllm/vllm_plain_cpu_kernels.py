"""Plain torch in place of the C++ kernels that vLLM's wheel lacks. Each has the name and arguments of vLLM's own.

Speculative decoding, sliding windows, `logit_bias` and `min_tokens` have no kernel here.
"""

import torch

KERNELS = []


def kernel(function):
    KERNELS.append(function)
    return function


def spans(index, starts):
    """For each request in the batch: its row, its entry in `index`, and the range of its tokens."""
    starts = starts.tolist()
    return [(row, request, starts[row], starts[row + 1]) for row, request in enumerate(index.tolist())]


@kernel
def init_cpu_memory_env(nodes):
    """NUMA placement, which the tests do without."""


@kernel
def get_scheduler_metadata(*arguments):
    """The work plan of the C++ attention kernel, which its substitute does not read."""


@kernel
def prepare_prefill_inputs_cpu(ids, following, index, starts, tokens, prompt_len, done):
    for _, request, start, end in spans(index, starts):
        if (position := int(done[request])) < prompt_len[request]:
            ids[start:end] = tokens[request, position : position + end - start]


@kernel
def prepare_pos_seq_lens_cpu(index, starts, done, positions, lengths):
    lengths.zero_()
    for row, request, start, end in spans(index, starts):
        lengths[row] = done[request] + end - start
        positions[start:end] = done[request] + torch.arange(end - start)


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, index, last, starts, lengths, prompt_len, *drafts):
    for row, request, _, end in spans(index, starts):
        if lengths[row] > prompt_len[request]:
            ids[end - 1] = int(last[request])
    return starts[1 : len(index) + 1].long() - 1


@kernel
def post_update_cpu(index, done, last, counts, sampled, num_sampled, rejected, starts, tokens, total):
    for row, request, start, end in spans(index, starts):
        for token in sampled[row, : num_sampled[row]].tolist():
            last[request] = token
            tokens[request, total[request]] = token
            total[request] += 1
            if counts is not None:
                counts[request, token] += 1
        done[request] += end - start - rejected[row]


@kernel
def get_prompt_logprobs_token_ids_cpu(count, starts, index, done, tokens):
    rows = [tokens[request, done[request] + 1 :][: end - start] for _, request, start, end in spans(index, starts)]
    return torch.cat(rows).long()


@kernel
def gather_block_table_cpu(table, out, index, num_blocks, padded):
    out[: len(index)] = table[index]
    out[len(index) : padded] = 0


@kernel
def compute_slot_mapping_cpu(table, slots, index, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for _, request, start, end in spans(index, starts):
        if enabled and request >= 0:
            own = positions[start:end]
            slots[start:end] = table[request, own // size].long() * size + own % size


@kernel
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, size):
    """The same for an encoder, whose table has one row for each request in the batch."""
    compute_slot_mapping_cpu(table, slots, torch.arange(len(table)), starts, positions, size, True, -1)


@kernel
def gumbel_sample_cpu(logits, index, temperatures, seeds, positions, divide, *rest):
    out = logits.argmax(-1)
    for row, request in enumerate(index.tolist()):
        if temperature := float(temperatures[request]):
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))))
            probabilities = (logits[row].float() / (temperature if divide else 1)).softmax(-1)
            out[row] = probabilities.multinomial(1, generator=generator)
    return out


@kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *rest):
    real = (slots >= 0).nonzero()[:, 0]
    block = slots[real] // keys.shape[2]
    offset = slots[real] % keys.shape[2]
    keys[block, :, offset] = key[real]
    values[block, :, offset] = value[real]


@kernel
def cpu_attention_with_kv_cache(query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, *rest):
    for row, length, start, end in spans(lengths, starts):
        blocks = table[row, : -(-length // keys.shape[2])]
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (keys, values))
        mask = torch.ones(end - start, length, dtype=torch.bool)
        if causal:
            mask = mask.tril(length - (end - start))
        attended = torch.nn.functional.scaled_dot_product_attention(
            query[None, start:end].transpose(1, 2), key, value, mask, scale=scale, enable_gqa=True
        )
        out[start:end] = attended[0].transpose(0, 1)
