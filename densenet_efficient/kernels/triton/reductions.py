"""Reductions over all positions, done in the kernel launch that computes their terms.

Each program writes its partial sum to `shares` and increments an atomic counter in `tickets`. The
last program to finish for its columns adds up the partial sums in a fixed order. This needs no
second launch, no waiting and no floating-point atomics, and is deterministic.
"""

import triton
import triton.language as tl

SHARES = tl.constexpr(32)  # how many the last program reads at a time


@triton.jit
def is_last(tickets: tl.tensor) -> tl.tensor:
    """Whether the other programs of these columns are done. It leaves the counter at zero."""
    counter = tickets + tl.program_id(0)
    # One thread takes the ticket. The barriers order the others' stores before its release, and
    # their loads after its acquire.
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == tl.num_programs(1) - 1
    tl.debug_barrier()
    tl.store(counter, 0, last)
    return last


@triton.jit
def write_share(
    shares: tl.tensor,  # [fields, programs, width]
    field: tl.constexpr,
    value: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> None:
    row = tl.cast(field * tl.num_programs(1) + tl.program_id(1), tl.int64)
    tl.store(shares + row * width + columns, value, columns < width)


@triton.jit
def read_shares(
    shares: tl.tensor, field: tl.constexpr, first: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    programs = first + tl.arange(0, SHARES)
    rows = (field * tl.num_programs(1) + programs).to(tl.int64)
    mask = (programs < tl.num_programs(1))[:, None] & (columns < width)[None, :]
    # ".cg" reads past this multiprocessor's own cache, which others' stores do not reach.
    return tl.load(
        shares + rows[:, None] * width + columns[None, :], mask, 0.0, cache_modifier=".cg"
    )


@triton.jit
def add_moments(
    count: tl.tensor, mean: tl.tensor, squares: tl.tensor, x: tl.tensor, exists: tl.tensor
) -> tuple:
    """Merge a tile into a count, a mean and a sum of squares about that mean (Chan's update)."""
    added = tl.sum(exists.to(tl.float32), 0)
    own_mean = tl.sum(tl.where(exists[:, None], x, 0.0), 0) / added
    centred = tl.where(exists[:, None], x - own_mean[None, :], 0.0)
    step, share = own_mean - mean, added / (count + added)
    squares += tl.sum(centred * centred, 0) + step * count * share * step
    return count + added, mean + step * share, squares


@triton.jit
def close_moments(
    count: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    shares: tl.tensor,
    tickets: tl.tensor,
    positions: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> None:
    """Write the mean and biased variance of all programs' `add_moments`."""
    total = tl.cast(positions, tl.float32)
    write_share(shares, 0, count / total, columns, width)
    write_share(shares, 1, mean, columns, width)
    write_share(shares, 2, squares / total, columns, width)
    if is_last(tickets):
        # Sum the differences from one partial mean, to keep precision if the mean is large.
        origin = tl.load(
            shares + tl.cast(tl.num_programs(1), tl.int64) * width + columns,
            columns < width,
            0.0,
            cache_modifier=".cg",
        )
        terms = tl.zeros((SHARES, columns.shape[0]), tl.float32)
        for first in range(0, tl.num_programs(1), SHARES):
            offset = read_shares(shares, 1, first, columns, width) - origin[None, :]
            terms += read_shares(shares, 0, first, columns, width) * offset
        overall = origin + tl.sum(terms, 0)
        terms = tl.zeros((SHARES, columns.shape[0]), tl.float32)
        for first in range(0, tl.num_programs(1), SHARES):
            offset = read_shares(shares, 1, first, columns, width) - overall[None, :]
            terms += read_shares(shares, 0, first, columns, width) * offset * offset
            terms += read_shares(shares, 2, first, columns, width)
        tl.store(out_mean + columns, overall, columns < width)
        tl.store(out_var + columns, tl.sum(terms, 0), columns < width)


@triton.jit
def close_norm(
    s0: tl.tensor,  # this program's sum of the masked gradient
    s1: tl.tensor,  # and of that gradient times the centred input
    scale: tl.tensor,
    var: tl.tensor,
    eps: tl.tensor,
    batch: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    gamma_grad: tl.tensor,
    beta_grad: tl.tensor,
    shares: tl.tensor,
    tickets: tl.tensor,
    positions: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> None:
    """Write a norm's gradients and, if it used the batch's statistics, add to `p` and `q`."""
    write_share(shares, 0, s0, columns, width)
    write_share(shares, 1, s1, columns, width)
    if is_last(tickets):
        terms0 = tl.zeros((SHARES, columns.shape[0]), tl.float32)
        terms1 = tl.zeros((SHARES, columns.shape[0]), tl.float32)
        for first in range(0, tl.num_programs(1), SHARES):
            terms0 += read_shares(shares, 0, first, columns, width)
            terms1 += read_shares(shares, 1, first, columns, width)
        valid = columns < width
        inverse_std = tl.rsqrt(tl.load(var + columns, valid, 1.0) + eps)
        of_beta, of_gamma = tl.sum(terms0, 0), tl.sum(terms1, 0) * inverse_std
        tl.store(beta_grad + columns, of_beta, valid)
        tl.store(gamma_grad + columns, of_gamma, valid)
        if batch != 0:
            share = scale / tl.cast(positions, tl.float32)
            tl.store(p + columns, tl.load(p + columns, valid) + share * of_beta, valid)
            of_q = share * inverse_std * of_gamma
            tl.store(q + columns, tl.load(q + columns, valid) + of_q, valid)
