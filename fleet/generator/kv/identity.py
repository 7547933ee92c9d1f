"""What two generators must have in common for one's KV to mean anything to the other."""

from pathlib import Path

from msgspec import Struct
from xxhash import xxh3_128

from fleet.generator.engine import EngineInfo
from fleet.generator.engines.catalog import needs_weights
from fleet.generator.fetch import CONFIG, weight_files
from fleet.generator.kv.libraries import library_of
from ipc.settings.generator import BLOCK_TOKENS, GeneratorSettings

_SOCKET_TRANSPORTS = "shm or tcp"  # A generator with either serves both.
_SAMPLES = 256
_SAMPLE_BYTES = 4096


class KvIdentity(Struct, frozen=True, kw_only=True):
    """The model, weights, KV layout and transport. A transfer is refused unless both sides have the same."""

    model: str
    weights: str
    engine: str
    kv_format: str
    kv_bytes_per_token: int
    page_tokens: int = BLOCK_TOKENS
    transport: str = _SOCKET_TRANSPORTS
    page_memory: str = "cpu"  # the type of the device that has the pages

    @property
    def page_bytes(self) -> int:
        return self.page_tokens * self.kv_bytes_per_token

    def differences(self, other: "KvIdentity") -> str:
        return ", ".join(
            f"{name} ({getattr(self, name)} against {getattr(other, name)})"
            for name in self.__struct_fields__
            if getattr(self, name) != getattr(other, name)
        )


def identify(settings: GeneratorSettings, info: EngineInfo) -> KvIdentity:
    folder = Path(settings.directory)
    files = [folder / CONFIG, *(() if needs_weights(settings.engine) is False else weight_files(folder))]
    return KvIdentity(
        model=settings.model,
        weights=_fingerprint([path for path in files if path.is_file()]),
        engine=settings.engine,
        kv_format=info.kv_format,
        kv_bytes_per_token=info.kv_bytes_per_token,
        transport=library_of(settings) or _SOCKET_TRANSPORTS,
        page_memory=info.page_device.partition(":")[0] or "cpu",
    )


def _fingerprint(files: list[Path]) -> str:
    """Hashes evenly spread samples of the files. That tells two fine-tunes apart without reading gigabytes."""
    digest = xxh3_128()
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
