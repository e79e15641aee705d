"""Norm, activation and an average or maximum pool, each way.

A map always has three axes here: depth, height and width (d, h, w). A tap is a place in a window,
numbered in that order.
"""

import triton
import triton.language as tl

from .reductions import close_norm
from .tiles import activate, before_activation, columns_of, kernel, load_norm, narrow, rows_of, tile


@triton.jit
def coordinates(rows: tl.tensor, d: tl.tensor, h: tl.tensor, w: tl.tensor) -> tuple:
    """The image of each position, and its place on each axis."""
    lines = rows // w
    planes = lines // h
    images = planes // d
    at_d, at_h, at_w = planes - images * d, lines - planes * h, rows - lines * w
    return images, at_d.to(tl.int32), at_h.to(tl.int32), at_w.to(tl.int32)


@kernel
def pool(
    x: tl.tensor,
    x_stride: tl.int32,
    mean: tl.tensor,
    var: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.float32,
    kind: tl.constexpr,
    a: tl.float32,
    b: tl.float32,
    out: tl.tensor,  # written unless `locates`
    out_stride: tl.int32,
    taps: tl.tensor,  # where each maximum lies, written if `locates`
    taps_stride: tl.int32,
    locates: tl.int32,
    maximum: tl.int32,
    in_d: tl.int32, in_h: tl.int32, in_w: tl.int32,
    out_d: tl.int32, out_h: tl.int32, out_w: tl.int32,
    size_d: tl.int32, size_h: tl.int32, size_w: tl.int32,
    step_d: tl.int32, step_h: tl.int32, step_w: tl.int32,
    pad_d: tl.int32, pad_h: tl.int32, pad_w: tl.int32,
    positions: tl.int64,  # of the output
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    columns, valid = columns_of(tl.program_id(0), width, COLUMNS, ALIGN)
    centre, scale, shift = load_norm(mean, var, gamma, beta, eps, columns, valid)
    size = size_d * size_h * size_w
    for index in range(tl.program_id(1), tl.cdiv(positions, ROWS), tl.num_programs(1)):
        rows, exists = rows_of(index, positions, ROWS)
        images, at_d, at_h, at_w = coordinates(rows, out_d, out_h, out_w)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        best = tl.zeros((ROWS, COLUMNS), tl.float32)
        best_tap = tl.full((ROWS, COLUMNS), -1, tl.int32)
        for tap in range(0, size):
            d = at_d * step_d + (tap // (size_h * size_w) - pad_d)
            h = at_h * step_h + (tap // size_w % size_h - pad_h)
            w = at_w * step_w + (tap % size_w - pad_w)
            inside = (d >= 0) & (d < in_d) & (h >= 0) & (h < in_h) & (w >= 0) & (w < in_w)
            source = ((images * in_d + d) * in_h + h) * in_w + w
            reads = (exists & inside)[:, None] & valid[None, :]
            values = tl.load(tile(x, x_stride, source, columns, ALIGN), reads, 0.0)
            activation = activate(values, centre, scale, shift, kind, a, b).to(tl.float32)
            total += activation  # an average has no padding
            # As in torch, the first of equals wins, and NaN beats everything.
            better = reads & ((activation > best) | (activation != activation) | (best_tap < 0))
            best = tl.where(better, activation, best)
            best_tap = tl.where(better, tap, best_tap)
        mask = exists[:, None] & valid[None, :]
        if locates != 0:
            tl.store(tile(taps, taps_stride, rows, columns, ALIGN), best_tap, mask)
        else:
            result = narrow(tl.where(maximum != 0, best, total / size), out.dtype.element_ty)
            tl.store(tile(out, out_stride, rows, columns, ALIGN), result, mask)


@kernel
def pool_backward(
    grad: tl.tensor,  # of the pooled size
    grad_stride: tl.int32,
    taps: tl.tensor,  # from `pool`, read if `maximum`
    taps_stride: tl.int32,
    maximum: tl.int32,
    in_d: tl.int32, in_h: tl.int32, in_w: tl.int32,
    out_d: tl.int32, out_h: tl.int32, out_w: tl.int32,
    size_d: tl.int32, size_h: tl.int32, size_w: tl.int32,
    step_d: tl.int32, step_h: tl.int32, step_w: tl.int32,
    pad_d: tl.int32, pad_h: tl.int32, pad_w: tl.int32,
    x: tl.tensor,
    x_stride: tl.int32,
    mean: tl.tensor,
    var: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.float32,
    kind: tl.constexpr,
    a: tl.float32,
    b: tl.float32,
    sums: tl.tensor,
    sums_stride: tl.int32,
    batch: tl.int32,
    p: tl.tensor,
    q: tl.tensor,
    gamma_grad: tl.tensor,
    beta_grad: tl.tensor,
    shares: tl.tensor,
    tickets: tl.tensor,
    positions: tl.int64,  # of the input
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """Each position gathers from the windows that cover it, so that none is written twice."""
    columns, valid = columns_of(tl.program_id(0), width, COLUMNS, ALIGN)
    centre, scale, shift = load_norm(mean, var, gamma, beta, eps, columns, valid)
    cover_h, cover_w = tl.cdiv(size_h, step_h), tl.cdiv(size_w, step_w)
    divisor = tl.where(maximum != 0, 1, size_d * size_h * size_w).to(tl.float32)
    s0 = tl.zeros((ROWS, COLUMNS), tl.float32)
    s1 = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(positions, ROWS), tl.num_programs(1)):
        rows, exists = rows_of(index, positions, ROWS)
        images, at_d, at_h, at_w = coordinates(rows, in_d, in_h, in_w)
        at_d, at_h, at_w = at_d + pad_d, at_h + pad_h, at_w + pad_w
        last_d, last_h, last_w = at_d // step_d, at_h // step_h, at_w // step_w
        incoming = tl.zeros((ROWS, COLUMNS), tl.float32)
        for back in range(0, tl.cdiv(size_d, step_d) * cover_h * cover_w):
            d = last_d - back // (cover_h * cover_w)
            h = last_h - back // cover_w % cover_h
            w = last_w - back % cover_w
            tap_d, tap_h, tap_w = at_d - d * step_d, at_h - h * step_h, at_w - w * step_w
            inside = (d >= 0) & (d < out_d) & (h >= 0) & (h < out_h) & (w >= 0) & (w < out_w)
            covers = exists & inside & (tap_d < size_d) & (tap_h < size_h) & (tap_w < size_w)
            reads = covers[:, None] & valid[None, :]
            window = ((images * out_d + d) * out_h + h) * out_w + w
            term = tl.load(tile(grad, grad_stride, window, columns, ALIGN), reads, 0.0)
            term = term.to(tl.float32)
            if maximum != 0:
                best = tl.load(tile(taps, taps_stride, window, columns, ALIGN), reads, 0)
                tap = (tap_d * size_h + tap_h) * size_w + tap_w
                term = tl.where(best == tap[:, None], term, 0.0)
            incoming += term
        mask = exists[:, None] & valid[None, :]
        values = tl.load(tile(x, x_stride, rows, columns, ALIGN), mask, 0.0)
        masked = before_activation(
            incoming / divisor, values, centre, scale, shift, kind, a, b, mask
        )
        s0 += masked
        s1 += masked * (values.to(tl.float32) - centre[None, :])
        tl.store(tile(sums, sums_stride, rows, columns, ALIGN), masked * scale[None, :], mask)
    close_norm(
        tl.sum(s0, 0), tl.sum(s1, 0), scale, var, eps, batch, p, q, gamma_grad, beta_grad,
        shares, tickets, positions, columns, width,
    )  # fmt: skip
