"""Makes Triton's interpreter check what a GPU would punish but the interpreter lets pass."""

import functools

import numpy as np
import torch
from triton.runtime import interpreter

from densenet_efficient.kernels.triton import launch


def install(monkeypatch):
    """Every launch must keep inside its arguments and honour its alignment."""
    builder, run, touched = interpreter.interpreter_builder, launch.run, []

    def watch(name, mask_at):
        original = getattr(builder, name)

        def access(*arguments):
            pointers, mask = arguments[0].data, arguments[mask_at].data
            touched.append(pointers[np.broadcast_to(mask, pointers.shape).astype(bool)])
            return original(*arguments)

        monkeypatch.setattr(type(builder), name, staticmethod(access))

    def checked_run(call):
        touched.clear()
        run(call)
        tensors = [x for x in call.arguments if isinstance(x, torch.Tensor) and x.numel()]
        allowed = np.concatenate([addresses(x) for x in tensors])
        reached = np.concatenate(touched).astype(np.int64)
        assert np.isin(reached, allowed, kind="sort").all(), f"{call.kernel} strays"

    def checked_hint(pointers, multiples):
        assert not (pointers.handle.data[:, 0] % multiples[1]).any(), "a vector is misaligned"
        return pointers

    def patch_language(language, *rest, original=interpreter._patch_lang_core):
        original(language, *rest)
        language.multiple_of = checked_hint
        # Triton 3.6 makes loop bounds in a way that NumPy 2.4 refuses.
        language.tensor.__index__ = lambda scalar: scalar.handle.data.item()

    monkeypatch.setattr(interpreter, "_patch_lang_core", patch_language)
    watch("create_masked_load", 1)
    watch("create_masked_store", 2)
    monkeypatch.setattr(launch, "run", checked_run)


def addresses(x):
    steps = [np.arange(n, dtype=np.int64) * stride for n, stride in zip(x.shape, x.stride())]
    return x.data_ptr() + functools.reduce(np.add.outer, steps).ravel() * x.element_size()
