"""vLLM's own CPU platform, with substitutes for its compiled kernels."""

import torch
from vllm.platforms.cpu import CpuArchEnum, CpuPlatform
from vllm_plain_cpu_kernels import KERNELS


class PlainCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86 vLLM demands triton-cpu, which has no wheel.

    @classmethod
    def import_kernels(cls):
        for kernel in KERNELS:
            setattr(torch.ops._C, kernel.__name__, kernel)

    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        config.compilation_config.custom_ops = ["none"]  # vLLM's own torch forms of norms, RoPE and SiLU
        config.parallel_config.distributed_executor_backend = "uni"  # as on one GPU: API server and engine core
