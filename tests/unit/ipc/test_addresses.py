import pytest

from ipc.addresses import Address, AddressError, Endpoint, parse_addresses


@pytest.mark.parametrize(
    ("typed", "urls"),
    [
        ("host:8000", ["http://host:8000"]),
        (" HTTP://Host:8000/ ", ["http://host:8000"]),
        ("http://host:8000/v1", ["http://host:8000"]),
        ("http://host:8000/v1/chat/completions", ["http://host:8000"]),
        ("https://host/team/a/v1/", ["https://host:443/team/a"]),
        ("host", ["http://host:80"]),
        ("[0:0::1]:8000", ["http://[::1]:8000"]),
        ("[::1]", ["http://[::1]:80"]),
        ("host:8300-8302/v1", ["http://host:8300", "http://host:8301", "http://host:8302"]),
        ("host:8300, 8305", ["http://host:8300", "http://host:8305"]),
    ],
)
def test_urls_as_people_type_them(typed, urls):
    assert parse_addresses(typed) == [Address(url) for url in urls]


def test_a_rank_is_kept_apart_from_the_url():
    (address,) = parse_addresses("http://10.0.0.5:30000@2")
    assert (address, address.name) == (Address("http://10.0.0.5:30000", 2), "10.0.0.5:30000@2")
    assert Endpoint.of(address.url) == Endpoint(False, "10.0.0.5", 30000, "")


def test_two_spellings_of_loopback_have_one_identity():
    assert parse_addresses("localhost:1/v1")[0].identity == parse_addresses("http://127.0.0.1:1")[0].identity


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "host is missing"),
        ("8000", "127.0.0.1:8000"),
        ("::1:8000", "brackets"),
        ("ftp://host", "http or https"),
        ("host:99999", "between 1 and 65535"),
        ("host:8307-8300", "lower port first"),
        ("host:1-5000", "more than 1024"),
        ("host:eighty", "not a port"),
        ("ho st:80", "not a host name"),
        ("host:80/a\r\nb", "engine address"),
        ("host:80?key=1", "no query"),
        ("http://user:hunter2@host", "api_key"),
    ],
)
def test_a_bad_address_is_refused_with_its_cause(typed, cause):
    with pytest.raises(AddressError, match=cause) as refusal:
        parse_addresses(typed)
    assert "hunter2" not in str(refusal.value)
