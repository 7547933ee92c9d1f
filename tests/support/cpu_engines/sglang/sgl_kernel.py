"""Takes the place of SGLang's compiled kernels. Any name imports, and calling one fails."""

import torch


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def _noise(seed: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """For requests with a `seed`. The numbers are repeatable, but are not SGLang's own."""
    pairs = zip(seed.tolist(), positions.tolist(), strict=True)
    generators = (torch.Generator().manual_seed(hash(pair)) for pair in pairs)
    rows = [torch.randint(2**32, columns.shape, generator=generator) for generator in generators]
    return torch.stack(rows).to(torch.uint32)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing
