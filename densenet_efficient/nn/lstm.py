"""The LSTM of Ba, Kiros and Hinton's "Layer Normalization", 2016."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._arguments import is_number, whole
from ..guards.context import autocast_dtype
from ..kernels.interface import sum_dtype
from .lstm_function import lstm_layer, private_copy

State = tuple[Tensor, Tensor]


class _Base(nn.Module):
    """Holds one set of parameters per name suffix, and runs one such set over a sequence."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool, eps: float) -> None:
        super().__init__()
        self.input_size = whole("input_size", input_size)
        self.hidden_size = whole("hidden_size", hidden_size)
        if not is_number(eps) or not eps > 0:
            raise ValueError(f"eps must be a number above 0, not {eps!r}")
        self.bias, self.eps = bool(bias), float(eps)
        self._shapes: dict[str, tuple[int, ...]] = {}

    def _add_parameters(
        self, suffix: str, inputs: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        width, gates = self.hidden_size, 4 * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (gates, inputs),
            "weight_hh": (gates, width),
        }
        for kind in ("bias", "gain") if self.bias else ("gain",):
            shapes |= {f"{kind}_ih": (gates,), f"{kind}_hh": (gates,), f"{kind}_cell": (width,)}
        for name, shape in shapes.items():
            self._shapes[name + suffix] = shape
            value = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name + suffix, nn.Parameter(value))

    def reset_parameters(self) -> None:
        """Initialise the weights as `nn.LSTM` does, the gains to 1 and the biases to 0."""
        bound = self.hidden_size**-0.5
        for name in self._shapes:
            if name.startswith("weight"):
                nn.init.uniform_(getattr(self, name), -bound, bound)
            else:
                nn.init.constant_(getattr(self, name), float(name.startswith("gain")))

    def _parameter(self, name: str, x: Tensor) -> Tensor:
        # Read the attribute, so that pruning and parametrizations apply. Check its shape here,
        # because the kernels do not.
        value = getattr(self, name)
        if _checks_sizes() and tuple(value.shape) != self._shapes[name]:
            raise ValueError(
                f"{name} must have size {self._shapes[name]}, not {tuple(value.shape)}"
            )
        _check_device_and_dtype(name, value, x)
        return value

    def _run(
        self, suffix: str, x: Tensor, state: Sequence[Tensor], sizes: Tensor | None, reverse: bool
    ) -> Sequence[Tensor]:
        real = sum_dtype(x.dtype)
        names = ["weight_ih", "weight_hh", "gain_ih", "gain_hh", "gain_cell"]
        names += ["bias_ih", "bias_hh", "bias_cell"] if self.bias else []
        own = [self._parameter(name + suffix, x).to(real) for name in names]
        if self.bias:
            bias, cell_bias = own[5] + own[6], own[7]
        else:
            bias, cell_bias = torch.zeros_like(own[2]), torch.zeros_like(own[4])
        affine = torch.cat([own[2], own[3], bias, own[4], cell_bias])
        weights = own[:2] if autocast_dtype(x) is None else map(private_copy, own[:2])
        tensors = [*(t.to(real) for t in (x, *state)), *weights, affine]
        results = lstm_layer(tensors, sizes, reverse, self.eps)
        return [t.to(x.dtype) for t in results] if autocast_dtype(x) is None else results

    def _check_input(self, x: object, ranks: tuple[int, ...]) -> None:
        name = type(self).__name__
        if not isinstance(x, Tensor) or not x.is_floating_point():
            kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} needs a floating-point tensor as its input, not {kind}")
        if _checks_sizes() and (x.dim() not in ranks or x.shape[-1] != self.input_size):
            raise ValueError(
                f"{name} needs an input of {' or '.join(map(str, ranks))} dimensions, the last of "
                f"input_size={self.input_size}, but got one of size {tuple(x.shape)}"
            )

    def _initial_state(self, hx: object, x: Tensor, leading: tuple[int, ...]) -> Sequence[Tensor]:
        shape = (*leading, self.hidden_size)
        if hx is None:
            return [x.new_zeros(shape)] * 2
        if not isinstance(hx, (tuple, list)) or [isinstance(t, Tensor) for t in hx] != [True] * 2:
            raise TypeError("hx must be a pair of tensors: the hidden state and the cell state")
        for name, value in zip(("the hidden state", "the cell state"), hx):
            if _checks_sizes() and tuple(value.shape) != shape:
                raise ValueError(f"{name} must have size {shape}, not {tuple(value.shape)}")
            _check_device_and_dtype(name, value, x)
        return hx


class LayerNormLSTMCell(_Base):
    """One time step of `LayerNormLSTM`, with the interface of `nn.LSTMCell`.

    Args:
        input_size: the number of features in the input.
        hidden_size: the number of features in the hidden state.
        bias: if False, the layer has none of its three biases.
        device: the device of the parameters.
        dtype: the dtype of the parameters.
        eps: a value added to the variance in each layer norm.

    Shape:
        - Input: `input` of shape (N, input_size). Omit N everywhere for unbatched input.
        - State: optionally `hx = (h, c)`, each of shape (N, hidden_size) and zero by default.
        - Output: the next `(h, c)`.

    Example:
        >>> import torch
        >>> from densenet_efficient.nn import LayerNormLSTMCell
        >>> cell = LayerNormLSTMCell(8, 16)
        >>> h, c = cell(torch.randn(2, 8))
        >>> h, c = cell(torch.randn(2, 8), (h, c))
        >>> h.shape
        torch.Size([2, 16])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, eps)
        self._add_parameters("", self.input_size, device=device, dtype=dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        self._check_input(input, (1, 2))
        state = self._initial_state(hx, input, tuple(input.shape[:-1]))
        x = input.reshape(1, -1, self.input_size)
        _, h, c = self._run("", x, [t.reshape(-1, self.hidden_size) for t in state], None, False)
        return (h, c) if input.dim() == 2 else (h[0], c[0])

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, bias={self.bias}, eps={self.eps}"


class LayerNormLSTM(_Base):
    """An LSTM with three layer norms in each time step, with the interface of `nn.LSTM`.

        i, f, g, o = norm(weight_ih x) gain_ih + bias_ih + norm(weight_hh h) gain_hh + bias_hh
        c = sigmoid(f) c + sigmoid(i) tanh(g)
        h = sigmoid(o) tanh(norm(c) gain_cell + bias_cell)

    The norms in the first line are taken over all four gates together. Parameter names have the
    suffixes of `nn.LSTM`: `_l0`, `_l0_reverse` and so on. The layer computes in float32 or float64,
    and returns float32 under autocast. A double backward recomputes the layer as a loop of ordinary
    torch operations.

    Args:
        input_size: the number of features in the input.
        hidden_size: the number of features in the hidden state.
        num_layers: the number of stacked LSTM layers.
        bias: if False, the layer has none of its three biases.
        batch_first: if True, the input and output have the batch dimension first. This does not
            apply to the hidden and cell states.
        dropout: the probability of dropout on the output of every layer except the last.
        bidirectional: if True, each layer also reads the sequence in reverse.
        eps: a value added to the variance in each layer norm.
        device: the device of the parameters.
        dtype: the dtype of the parameters.

    Shape:
        - Input: `input` of shape (L, N, input_size), where L is the sequence length, or a
            `PackedSequence`. Omit N everywhere for unbatched input.
        - State: optionally `hx = (h, c)`, each of shape (D * num_layers, N, hidden_size) and zero
            by default. D is 2 if the LSTM is bidirectional, and otherwise 1.
        - Output: `output, (h, c)`, where `output` has shape (L, N, D * hidden_size) or is packed
            like the input, and `(h, c)` is the final state.

    Example:
        >>> import torch
        >>> from densenet_efficient.nn import LayerNormLSTM
        >>> lstm = LayerNormLSTM(8, 16, batch_first=True, bidirectional=True)
        >>> output, (h, c) = lstm(torch.randn(3, 5, 8))
        >>> output.shape, h.shape
        (torch.Size([3, 5, 32]), torch.Size([2, 3, 16]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, eps)
        self.num_layers = whole("num_layers", num_layers)
        if not is_number(dropout) or not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be a number from 0 to 1, not {dropout!r}")
        if dropout > 0 and self.num_layers == 1:
            warnings.warn("dropout acts between layers, so it needs num_layers > 1", stacklevel=2)
        self.batch_first, self.bidirectional = bool(batch_first), bool(bidirectional)
        self.dropout = float(dropout)
        inputs = self.input_size
        for layer in range(self.num_layers):
            for suffix in self._suffixes(layer):
                self._add_parameters(suffix, inputs, device=device, dtype=dtype)
            inputs = self.hidden_size * (1 + self.bidirectional)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def forward(self, input: Tensor | PackedSequence, hx: State | None = None) -> tuple[Any, State]:
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        self._check_input(input, (2, 3))
        batched = input.dim() == 3
        x = input.transpose(0, 1) if batched and self.batch_first else input
        if _checks_sizes() and x.shape[0] == 0:
            raise ValueError(f"the input of size {tuple(input.shape)} has no steps")
        state = self._state_for(hx, x, *x.shape[1:-1])
        if not batched:
            out, h, c = self._layers(x.unsqueeze(1), [t.unsqueeze(1) for t in state], None)
            return out.squeeze(1), (h.squeeze(1), c.squeeze(1))
        out, h, c = self._layers(x, state, None)
        return out.transpose(0, 1) if self.batch_first else out, (h, c)

    def _forward_packed(
        self, input: PackedSequence, hx: State | None
    ) -> tuple[PackedSequence, State]:
        x, sizes, order, inverse = input
        self._check_input(x, (2,))
        if len(sizes) == 0:
            raise ValueError("the PackedSequence has no steps")
        state = self._state_for(hx, x, int(sizes[0]))
        if order is not None:
            if len(order) != state[0].shape[1]:
                raise ValueError("a PackedSequence's sorted_indices must list each sequence once")
            state = [t.index_select(1, order) for t in state]
        out, h, c = self._layers(x, state, sizes)
        if inverse is not None:
            h, c = h.index_select(1, inverse), c.index_select(1, inverse)
        return PackedSequence(out, sizes, order, inverse), (h, c)

    def _state_for(self, hx: State | None, x: Tensor, *batch: int) -> Sequence[Tensor]:
        return self._initial_state(
            hx, x, (self.num_layers * (2 if self.bidirectional else 1), *batch)
        )

    def _layers(
        self, x: Tensor, state: Sequence[Tensor], sizes: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden: list[Tensor] = []
        cells: list[Tensor] = []
        for layer in range(self.num_layers):
            if layer > 0 and self.dropout > 0:
                x = F.dropout(x, self.dropout, self.training)
            outputs = []
            for direction, suffix in enumerate(self._suffixes(layer)):
                first = [t[len(hidden)] for t in state]
                out, h, c = self._run(suffix, x, first, sizes, direction == 1)
                outputs.append(out)
                hidden.append(h)
                cells.append(c)
            x = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        return x, torch.stack(hidden), torch.stack(cells)

    def flatten_parameters(self) -> None:
        """Do nothing. This method exists so that code written for `nn.LSTM` runs."""

    def extra_repr(self) -> str:
        names = "num_layers", "bias", "batch_first", "dropout", "bidirectional", "eps"
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.input_size}, {self.hidden_size}, {options}"


def _checks_sizes() -> bool:
    """Whether to check sizes. Under `torch.jit.trace`, comparing them causes a warning."""
    return not torch.jit.is_tracing()


def _check_device_and_dtype(name: str, value: Tensor, x: Tensor) -> None:
    if value.device != x.device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {x.device}")
    if value.dtype != x.dtype and (autocast_dtype(x) is None or autocast_dtype(value) is None):
        raise TypeError(f"{name} is {value.dtype}, but the input is {x.dtype}")
