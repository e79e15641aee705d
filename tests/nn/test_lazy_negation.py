"""torch may keep a negation as a flag, which a kernel that reads memory would miss."""

import pytest
import torch

from densenet_efficient.nn import L2Normalize, LayerNorm, LayerNorm2d, LayerNormLSTM
from tests.nn.support import assert_near, shaken

LAYERS = {
    "LayerNorm": (lambda: LayerNorm(6), (4, 6)),
    "LayerNorm2d": (lambda: LayerNorm2d(6), (2, 6, 1, 1)),
    "L2Normalize": (L2Normalize, (4, 6)),
    "LayerNormLSTM": (lambda: LayerNormLSTM(6, 3), (4, 2, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("order", [1, 2])
def test_parameters_inputs_and_gradients(each_backend, name, order):
    def results(store):
        torch.manual_seed(0)
        make, size = LAYERS[name]
        layer = shaken(make().double())
        for key, value in list(layer.named_parameters()):
            setattr(layer, key, torch.nn.Parameter(store(value.detach())))
        x = store(torch.randn(size).double()).requires_grad_()
        if isinstance(layer, LayerNormLSTM):
            out, state = layer(x, [store(torch.randn(1, 2, 3).double()) for _ in range(2)])
            outputs = [out, *state]
        else:
            outputs = [layer(x)]
        found = list(outputs)
        for left in reversed(range(order)):
            outputs = [out for out in outputs if out.requires_grad]
            grads = [store(torch.randn(out.shape).double()) for out in outputs]
            outputs = torch.autograd.grad(
                outputs,
                [x, *layer.parameters()],
                grads,
                create_graph=left > 0,
                materialize_grads=True,
            )
            found += outputs
        return found

    assert_near(results(lambda x: (-x)._neg_view()), results(torch.clone))
