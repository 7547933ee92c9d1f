"""The memory that a link's pages pass through. A library registers it once, rather than every page."""

from typing import Any

import torch

from fleet.generator.engine import Page, TensorPage


class StagingBuffer:
    """Room for one page, on the device that has the engine's pages. Only the thread that makes it may use it."""

    def __init__(self, size: int, page_device: str) -> None:
        self._tensor_pages = bool(page_device)
        self.tensor = torch.empty(size, dtype=torch.uint8, device=page_device or "cpu")
        if self.tensor.is_cuda:
            # Give this thread its own CUDA stream, so that it and the engine never wait for each other's kernels.
            torch.cuda.default_stream(self.tensor.device).synchronize()
            torch.cuda.set_device(self.tensor.device)
            torch.cuda.set_stream(torch.cuda.Stream())

    def put(self, data: Any) -> None:
        target = self.tensor if self._tensor_pages else self.tensor.numpy()
        target[: len(data)] = data
        if self.tensor.is_cuda:
            torch.cuda.current_stream().synchronize()

    def take(self, size: int) -> Page:
        if not self._tensor_pages:
            return Page(self.tensor.numpy()[:size].copy())
        data = self.tensor[:size].clone()
        if data.is_cuda:
            torch.cuda.current_stream().synchronize()
            data.record_stream(torch.cuda.default_stream())  # Keeps the memory from reuse while the engine reads it.
        return TensorPage(data)
