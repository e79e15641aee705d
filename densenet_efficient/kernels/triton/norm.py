"""The kernels around a convolution that cuDNN runs: one pass over a buffer each."""

import triton.language as tl

from .reductions import add_moments, close_moments, close_norm
from .tiles import (
    activate,
    before_activation,
    columns_of,
    kernel,
    load_norm,
    load_pending,
    narrow,
    only_if,
    resolve,
    rows_of,
    tile,
)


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
    """Each channel's mean and variance, taken while it is copied to its place."""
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
    sums_scale: tl.tensor,  # written if `sums` is narrow, and then `add` is 0
    add: tl.int32,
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
    """Mask, accumulate and reduce, and leave what the convolution's weight gradient needs."""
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
    out: tl.tensor,  # `sums` itself, or a buffer of the features' type
    out_stride: tl.int32,
    positions: tl.int64,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Write out a pending gradient."""
    columns, valid = columns_of(tl.program_id(0), width, COLUMNS, ALIGN)
    vectors = load_pending(sums, mean, p, q, sums_scale, columns, valid)
    for index in range(tl.program_id(1), tl.cdiv(positions, ROWS), tl.num_programs(1)):
        rows, exists = rows_of(index, positions, ROWS)
        mask = exists[:, None] & valid[None, :]
        total = tl.load(tile(sums, sums_stride, rows, columns, ALIGN), mask, 0.0)
        values = tl.load(tile(x, x_stride, rows, columns, ALIGN), mask, 0.0)
        grad = narrow(resolve(total, values, vectors), out.dtype.element_ty)
        tl.store(tile(out, out_stride, rows, columns, ALIGN), grad, mask)
