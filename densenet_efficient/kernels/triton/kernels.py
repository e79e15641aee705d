"""The kernels that `backend.py` launches. `tiles.py` says how they divide a buffer.

Their arguments are flat, as Triton would compile again for the alignment of each item of a tuple.
"""

import triton
import triton.language as tl

from .reductions import add_moments, close_moments, close_norm
from .tiles import (
    activate,
    before_activation,
    columns_of,
    dot,
    kernel,
    load_norm,
    load_pending,
    narrow,
    only_if,
    resolve,
    rows_of,
    tile,
)

# Around a convolution that cuDNN runs: one pass over a buffer each.


@kernel
def measure(
    x: tl.tensor,
    x_stride: tl.int32,
    copy: tl.tensor,  # written only if `copies`
    copy_stride: tl.int32,
    copies: tl.int32,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    shares: tl.tensor,
    tickets: tl.tensor,
    positions: tl.int64,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Compute each channel's mean and variance, optionally while copying `x` to `copy`."""
    columns, valid = columns_of(tl.program_id(0), width, COLUMNS, ALIGN)
    count = tl.zeros((COLUMNS,), tl.float32)
    mean = tl.zeros((COLUMNS,), tl.float32)
    squares = tl.zeros((COLUMNS,), tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(positions, ROWS), tl.num_programs(1)):
        rows, exists = rows_of(index, positions, ROWS)
        mask = exists[:, None] & valid[None, :]
        values = tl.load(tile(x, x_stride, rows, columns, ALIGN), mask, 0.0)
        if copies != 0:
            tl.store(tile(copy, copy_stride, rows, columns, ALIGN), values, mask)
        count, mean, squares = add_moments(count, mean, squares, values.to(tl.float32), exists)
    close_moments(
        count, mean, squares, out_mean, out_var, shares, tickets, positions, columns, width
    )


@kernel
def norm_relu(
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
    out: tl.tensor,
    out_stride: tl.int32,
    positions: tl.int64,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    columns, valid = columns_of(tl.program_id(0), width, COLUMNS, ALIGN)
    centre, scale, shift = load_norm(mean, var, gamma, beta, eps, columns, valid)
    for index in range(tl.program_id(1), tl.cdiv(positions, ROWS), tl.num_programs(1)):
        rows, exists = rows_of(index, positions, ROWS)
        mask = exists[:, None] & valid[None, :]
        values = tl.load(tile(x, x_stride, rows, columns, ALIGN), mask, 0.0)
        activation = activate(values, centre, scale, shift, kind, a, b)
        tl.store(tile(out, out_stride, rows, columns, ALIGN), activation, mask)


@kernel
def norm_relu_backward(
    grad: tl.tensor,  # the activation's gradient, which is replaced by the activation
    grad_stride: tl.int32,
    sums_scale: tl.tensor,  # written if `sums` is 16-bit, in which case `add` is 0
    add: tl.int32,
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
    positions: tl.int64,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """The backward of norm and activation. It replaces `grad` with the recomputed activation."""
    columns, valid = columns_of(tl.program_id(0), width, COLUMNS, ALIGN)
    centre, scale, shift = load_norm(mean, var, gamma, beta, eps, columns, valid)
    unscaled: tl.constexpr = sums.dtype.element_ty != tl.float32
    if unscaled:
        tl.store(
            sums_scale + columns, scale, valid & (tl.full((1,), tl.program_id(1), tl.int32) == 0)
        )
    s0 = tl.zeros((ROWS, COLUMNS), tl.float32)
    s1 = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(positions, ROWS), tl.num_programs(1)):
        rows, exists = rows_of(index, positions, ROWS)
        mask = exists[:, None] & valid[None, :]
        grad_tile = tile(grad, grad_stride, rows, columns, ALIGN)
        sums_tile = tile(sums, sums_stride, rows, columns, ALIGN)
        values = tl.load(tile(x, x_stride, rows, columns, ALIGN), mask, 0.0)
        incoming = tl.load(grad_tile, mask, 0.0).to(tl.float32)
        if not unscaled:
            before = tl.load(sums_tile, only_if(add, mask), 0.0)
        activation = activate(values, centre, scale, shift, kind, a, b)
        masked = before_activation(incoming, values, centre, scale, shift, kind, a, b, mask)
        if unscaled:  # the sums must be those of what is stored
            masked = narrow(masked, sums.dtype.element_ty).to(tl.float32)
        s0 += masked
        s1 += masked * (values.to(tl.float32) - centre[None, :])
        if unscaled:
            tl.store(sums_tile, narrow(masked, sums.dtype.element_ty), mask)
        else:
            tl.store(sums_tile, before + masked * scale[None, :], mask)
        tl.debug_barrier()  # the thread that stores an element need not be the one that loaded it
        tl.store(grad_tile, activation, mask)
    close_norm(
        tl.sum(s0, 0), tl.sum(s1, 0), scale, var, eps, batch, p, q, gamma_grad, beta_grad,
        shares, tickets, positions, columns, width,
    )  # fmt: skip


@kernel
def finish(
    sums: tl.tensor,
    sums_stride: tl.int32,
    x: tl.tensor,
    x_stride: tl.int32,
    mean: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    sums_scale: tl.tensor,
    out: tl.tensor,  # `sums` itself, or a buffer of the features' dtype
    out_stride: tl.int32,
    positions: tl.int64,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Evaluate a `Pending` gradient into `out`."""
    columns, valid = columns_of(tl.program_id(0), width, COLUMNS, ALIGN)
    vectors = load_pending(sums, mean, p, q, sums_scale, columns, valid)
    for index in range(tl.program_id(1), tl.cdiv(positions, ROWS), tl.num_programs(1)):
        rows, exists = rows_of(index, positions, ROWS)
        mask = exists[:, None] & valid[None, :]
        total = tl.load(tile(sums, sums_stride, rows, columns, ALIGN), mask, 0.0)
        values = tl.load(tile(x, x_stride, rows, columns, ALIGN), mask, 0.0)
        grad = narrow(resolve(total, values, vectors), out.dtype.element_ty)
        tl.store(tile(out, out_stride, rows, columns, ALIGN), grad, mask)


# Norm, activation and a 1x1 convolution, fused into one kernel for forward and one for backward.


@kernel
def pointwise(
    x: tl.tensor,  # [positions, inputs]
    x_stride: tl.int32,
    mean: tl.tensor,
    var: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.float32,
    kind: tl.constexpr,
    a: tl.float32,
    b: tl.float32,
    weight: tl.tensor,  # [width, inputs], float32
    weight_stride: tl.int32,
    inputs: tl.int32,
    out: tl.tensor,  # [positions, width]
    out_stride: tl.int32,
    measures: tl.int32,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    shares: tl.tensor,
    tickets: tl.tensor,
    positions: tl.int64,
    width: tl.int32,
    PRECISION: tl.constexpr,
    DEPTH: tl.constexpr,  # input channels in one product
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Normalise the input as it is loaded, and take the output's statistics as it is stored."""
    dtype: tl.constexpr = x.dtype.element_ty
    columns, valid = columns_of(tl.program_id(0), width, COLUMNS, ALIGN)
    count = tl.zeros((COLUMNS,), tl.float32)
    own_mean = tl.zeros((COLUMNS,), tl.float32)
    squares = tl.zeros((COLUMNS,), tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(positions, ROWS), tl.num_programs(1)):
        rows, exists = rows_of(index, positions, ROWS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(0, tl.cdiv(inputs, DEPTH)):
            read, present = columns_of(step, inputs, DEPTH, ALIGN)
            centre, scale, shift = load_norm(mean, var, gamma, beta, eps, read, present)
            x_tile = tile(x, x_stride, rows, read, ALIGN)
            values = tl.load(x_tile, exists[:, None] & present[None, :], 0.0)
            weight_tile = tile(weight, weight_stride, columns.to(tl.int64), read, ALIGN)
            filters = narrow(tl.load(weight_tile, valid[:, None] & present[None, :], 0.0), dtype)
            activation = activate(values, centre, scale, shift, kind, a, b)
            total = dot(activation, tl.trans(filters), total, PRECISION)
        result = narrow(total, dtype)
        mask = exists[:, None] & valid[None, :]
        tl.store(tile(out, out_stride, rows, columns, ALIGN), result, mask)
        if measures != 0:
            # Later layers read the rounded values, so take the statistics of those.
            stored = result.to(tl.float32)
            count, own_mean, squares = add_moments(count, own_mean, squares, stored, exists)
    if measures != 0:
        close_moments(
            count, own_mean, squares, out_mean, out_var, shares, tickets, positions, columns, width
        )


@kernel
def pointwise_backward(
    out_sums: tl.tensor,  # [positions, outputs]; with the next seven, the output's `Pending`
    out_sums_stride: tl.int32,
    out: tl.tensor,
    out_stride: tl.int32,
    out_mean: tl.tensor,
    out_p: tl.tensor,
    out_q: tl.tensor,
    out_scale: tl.tensor,
    weight: tl.tensor,  # [outputs, width], float32
    weight_stride: tl.int32,
    outputs: tl.int32,
    weight_grads: tl.tensor,  # [programs, outputs, width], for the caller to add up
    add: tl.int32,
    x: tl.tensor,  # [positions, width]
    x_stride: tl.int32,
    mean: tl.tensor,
    var: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.float32,
    kind: tl.constexpr,
    a: tl.float32,
    b: tl.float32,
    sums: tl.tensor,  # [positions, width]
    sums_stride: tl.int32,
    batch: tl.int32,
    p: tl.tensor,
    q: tl.tensor,
    gamma_grad: tl.tensor,
    beta_grad: tl.tensor,
    shares: tl.tensor,
    tickets: tl.tensor,
    positions: tl.int64,
    width: tl.int32,
    PRECISION: tl.constexpr,
    DEPTH: tl.constexpr,  # at least `outputs`
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Every gradient in one pass over the input and its shared gradient buffer."""
    dtype: tl.constexpr = x.dtype.element_ty
    columns, valid = columns_of(tl.program_id(0), width, COLUMNS, ALIGN)
    written, present = columns_of(0, outputs, DEPTH, ALIGN)
    centre, scale, shift = load_norm(mean, var, gamma, beta, eps, columns, valid)
    vectors = load_pending(out_sums, out_mean, out_p, out_q, out_scale, written, present)
    in_weight = present[:, None] & valid[None, :]
    weight_tile = tile(weight, weight_stride, written.to(tl.int64), columns, ALIGN)
    filters = narrow(tl.load(weight_tile, in_weight, 0.0), dtype)

    weight_grad = tl.zeros((DEPTH, COLUMNS), tl.float32)
    s0 = tl.zeros((COLUMNS,), tl.float32)
    s1 = tl.zeros((COLUMNS,), tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(positions, ROWS), tl.num_programs(1)):
        rows, exists = rows_of(index, positions, ROWS)
        in_out = exists[:, None] & present[None, :]
        total = tl.load(tile(out_sums, out_sums_stride, rows, written, ALIGN), in_out, 0.0)
        results = tl.load(tile(out, out_stride, rows, written, ALIGN), in_out, 0.0)
        mask = exists[:, None] & valid[None, :]
        values = tl.load(tile(x, x_stride, rows, columns, ALIGN), mask, 0.0)
        sums_tile = tile(sums, sums_stride, rows, columns, ALIGN)
        before = tl.load(sums_tile, only_if(add, mask), 0.0)

        # Rows past the end are zeroed in both factors: either might overflow float16.
        grad = resolve(total, results, vectors)
        grad = narrow(tl.where(exists[:, None], grad, 0.0), dtype)
        activation = activate(values, centre, scale, shift, kind, a, b)
        activation = tl.where(exists[:, None], activation, tl.zeros_like(activation))
        weight_grad = dot(tl.trans(grad), activation, weight_grad, PRECISION)
        incoming = dot(grad, filters, tl.zeros((ROWS, COLUMNS), tl.float32), PRECISION)
        masked = before_activation(incoming, values, centre, scale, shift, kind, a, b, mask)
        s0 += tl.sum(masked, 0)
        s1 += tl.sum(masked * (values.to(tl.float32) - centre[None, :]), 0)
        tl.store(sums_tile, before + masked * scale[None, :], mask)

    own = tl.cast(tl.program_id(1), tl.int64) * outputs + written
    tl.store(tile(weight_grads, width, own, columns, ALIGN), weight_grad, in_weight)
    close_norm(
        s0, s1, scale, var, eps, batch, p, q, gamma_grad, beta_grad,
        shares, tickets, positions, columns, width,
    )  # fmt: skip


# Norm, activation and an average or max pool, forward and backward. A map has three axes: depth,
# height and width (d, h, w). A tap is a place in a window, numbered in that order.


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
