"""torch's private names."""

import torch


def is_exporting() -> bool:
    # The compiler of torch 2.11 takes is_exporting() to be always true, but reads this flag right.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag
