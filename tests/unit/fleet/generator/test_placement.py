"""Which device a generator takes, and where a KV library may listen."""

import socket
from types import SimpleNamespace

import pytest

from fleet.generator.engines.transformers.placement import choose_device
from fleet.generator.errors import ModelError
from fleet.generator.kv import libraries
from fleet.generator.kv.endpoints import open_links
from fleet.generator.kv.links.interfaces import interface_of
from ipc.settings.generator import KvTransferSettings


def addresses(*texts):
    return [SimpleNamespace(family=socket.AF_INET6 if ":" in text else socket.AF_INET, address=text) for text in texts]


INTERFACES = {"lo": addresses("127.0.0.1", "::1"), "eth0": addresses("10.0.0.5", "10.0.0.6", "fd00::5", "fe80::1%eth0")}


def test_generators_take_the_visible_gpus_in_turn():
    assert [choose_device(None, "cuda", 3, index) for index in range(4)] == ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]


def test_a_generator_that_sees_one_gpu_or_none_or_is_given_a_device_takes_that():
    assert choose_device(None, "cuda", 1, 5) == "cuda:0"
    assert choose_device(None, None, 0, 5) == "cpu"
    assert choose_device("cuda:1", "cuda", 4, 2) == "cuda:1"


def test_an_address_names_its_interface():
    found = [interface_of(address, INTERFACES) for address in ("127.0.0.1", "::1", "10.0.0.5", "fd00:0::5")]
    assert found == ["lo", "lo", "eth0", "eth0"]


@pytest.mark.parametrize("address", ["10.0.0.6", "10.9.9.9"])
def test_an_address_on_which_a_library_would_not_listen_is_refused(address):
    with pytest.raises(ModelError, match=f"first address; {address} is not"):
        interface_of(address, INTERFACES)


@pytest.mark.parametrize("transport", ["nixl", "nccl"])
def test_a_library_does_not_start_beyond_loopback_with_no_secret(transport, monkeypatch):
    monkeypatch.setattr(libraries, "find_spec", lambda name: None)
    with pytest.raises(ModelError, match=r"kv_transfer\.secret must be set"):
        open_links(KvTransferSettings(transport=transport, host="10.0.0.5"), 1)
