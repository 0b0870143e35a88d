"""Launches of kernels that run for less time than it takes `launch` to look at their arguments."""

from collections.abc import Hashable
from typing import Any

import torch

from moe_kernels.backends.triton import launch


class Launcher:
    """Launches a kernel that specialises on nothing but its constants and what the caller names.

    Its integers must keep their width and, like pointers that may be unaligned, be in `do_not_specialize`.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self.kernel, self.options = kernel, options
        self._compiled: dict[tuple, tuple] = {}

    def __call__(self, device: torch.device, programs: int, variant: Hashable, *arguments: object) -> None:
        """Run at least one program. `variant` stands for the constants and the pointers' types."""
        index = device.index
        known = self._compiled.get((index, variant))
        if known and torch._C._cuda_getDevice() == index:
            run, function, metadata = known
            stream = torch._C._cuda_getCurrentRawStream(index)
            run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)
            return
        compiled = launch._launch_slowly(self.kernel, device, programs, arguments, self.options)
        if launch._SHORT_PATH:
            self._compiled[index, variant] = compiled.run, compiled.function, compiled.packed_metadata
