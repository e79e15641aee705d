"""What the kernels share: addressing, the norm's arithmetic, and loads of a pending gradient.

A buffer is a matrix of positions (rows) by channels (columns), given as a pointer and a row
stride. A program owns some columns and every `num_programs(1)`-th tile of rows. `ALIGN` channels
divide every width, row stride and address of a launch, and are moved by one instruction.
"""

import inspect
from collections.abc import Callable

import triton
import triton.language as tl

# Triton's interpreter multiplies bfloat16 matrices as integers, and truncates when it should round.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def kernel(function: Callable[..., None]) -> triton.KernelInterface:
    """`triton.jit`, specialised only on dtypes and constexpr arguments.

    By default Triton compiles again whenever an argument becomes 1 or a multiple of 16, which for
    a DenseNet's many widths means many variants, none of them checked ahead of time.
    """
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def only_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    # Triton 3.9's interpreter makes integers of a scalar comparison when it broadcasts one.
    return mask & (tl.full((1, 1), flag, tl.int32) != 0)


@triton.jit
def rows_of(index: tl.tensor, positions: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Return a tile's row indices, as int64 so that offsets cannot overflow, and their mask."""
    rows = tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, rows < positions


@triton.jit
def columns_of(
    index: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr, ALIGN: tl.constexpr
) -> tuple:
    columns = index * COLUMNS + tl.arange(0, COLUMNS)
    # The rounding changes nothing, but shows the compiler that a vector is masked as a whole.
    return columns, columns < width // ALIGN * ALIGN


@triton.jit
def tile(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    pointers = base + (rows[:, None] * stride + columns[None, :])
    return tl.multiple_of(pointers, [1, ALIGN * base.dtype.element_ty.primitive_bitwidth // 8])


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in float32."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def load_norm(
    mean: tl.tensor,
    var: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.tensor,
    columns: tl.tensor,
    valid: tl.tensor,
) -> tuple:
    """The centre, scale and shift of some channels, all zero where they are not valid."""
    inverse_std = tl.rsqrt(tl.load(var + columns, valid, 1.0) + eps)
    scale = tl.load(gamma + columns, valid, 0.0) * inverse_std
    return tl.load(mean + columns, valid, 0.0), scale, tl.load(beta + columns, valid, 0.0)


@triton.jit
def normalise(x: tl.tensor, centre: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Apply the norm and round to the dtype of `x`, as torch does before an activation."""
    # An explicit fma leaves the compiler no choice, so forward and backward agree on every sign.
    y = tl.fma(x.to(tl.float32) - centre[None, :], scale[None, :], shift[None, :])
    return narrow(y, x.dtype).to(tl.float32)


@triton.jit
def gated(y: tl.tensor, gain: tl.constexpr, cubic: tl.constexpr) -> tuple:
    """The value and slope of y * sigmoid(gain * (y + cubic * y^3))."""
    gate = 1 / (1 + tl.exp(tl.minimum(-gain * y * (1 + cubic * y * y), 80.0)))
    return y * gate, gate * (1 + y * gain * (1 + 3 * cubic * y * y) * (1 - gate))


@triton.jit
def curve(y: tl.tensor, kind: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tuple:
    """An activation's value and slope. Kinds are numbered as in `KERNEL_KINDS`, and keep NaN.

    The kind is a constant, so that ReLU's kernels spend no registers on the others.
    """
    if kind == 0:
        value, slope = tl.where(y <= 0, 0.0, y), tl.where(y <= 0, 0.0, 1.0)
    elif kind == 1:
        slope = tl.where(y > 0, 1.0, a)
        value = y * slope
    elif kind == 2:
        value = tl.where(y < a, a, tl.where(y > b, b, y))
        slope = tl.where((y <= a) | (y >= b), 0.0, 1.0)
    elif kind == 3:
        grown = a * tl.exp(tl.where(y > 0, 0.0, y))
        value, slope = tl.where(y > 0, y, grown - a), tl.where(y > 0, 1.0, grown)
    elif kind == 4:
        value, slope = gated(y, 1.0, 0.0)
    else:
        if a != 0:  # GELU's tanh form
            value, slope = gated(y, 1.5957691216057308, 0.044715)
        else:
            below = 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
            value, slope = y * below, below + y * tl.exp(-0.5 * y * y) * 0.3989422804014327
    return value, slope


@triton.jit
def activate(
    x: tl.tensor, centre: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    kind: tl.constexpr, a: tl.tensor, b: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The activation of `norm(x)`, in the dtype of `x`."""
    return narrow(curve(normalise(x, centre, scale, shift), kind, a, b)[0], x.dtype)


@triton.jit
def before_activation(
    grad: tl.tensor, x: tl.tensor, centre: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    kind: tl.constexpr, a: tl.tensor, b: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    slope = curve(normalise(x, centre, scale, shift), kind, a, b)[1]
    return tl.where((slope == 0) | ~mask, 0.0, grad * slope)


@triton.jit
def load_pending(
    sums: tl.tensor,
    mean: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    sums_scale: tl.tensor,
    columns: tl.tensor,
    valid: tl.tensor,
) -> tuple:
    """A `Pending`'s vectors, as `resolve` takes them."""
    if sums.dtype.element_ty == tl.float32:
        scale = tl.full(columns.shape, 1.0, tl.float32)
    else:
        scale = tl.load(sums_scale + columns, valid, 0.0)
    centre = tl.load(mean + columns, valid, 0.0)
    return centre, tl.load(p + columns, valid, 0.0), tl.load(q + columns, valid, 0.0), scale


@triton.jit
def resolve(sums: tl.tensor, values: tl.tensor, vectors: tl.tuple) -> tl.tensor:
    """The gradient that a `Pending` stands for."""
    centre, p, q, scale = vectors
    if sums.dtype != tl.float32:
        sums = sums.to(tl.float32) * scale[None, :]
    return sums - p[None, :] - q[None, :] * (values.to(tl.float32) - centre[None, :])
