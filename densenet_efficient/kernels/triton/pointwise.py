"""Norm, activation and a convolution of size 1 as one matrix product, each way."""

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
    """The input is normalised as it is loaded, and the output measured as it is stored."""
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
            # Readers see the rounded values, so those are the ones to measure.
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
