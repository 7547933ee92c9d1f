"""The entry point of a vLLM platform plugin. vLLM loads it before any platform's module can be imported."""


def register():
    return "vllm_plain_cpu_platform.PlainCpu"
