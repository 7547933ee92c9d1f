"""Keys, TLS and CORS, toward clients and toward engines."""

import json
import ssl

import httpx
import openai
import pytest
import trustme

from tests.support.engine import Engine, expected_text
from tests.support.fleet import Fleet, wait_until
from tests.support.http import CHAT, Stream, chat

KEY = {"authorization": "Bearer secret-a"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("access"), trustme.CA()
    certificate = authority.issue_cert("localhost", "127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    authority.cert_pem.write_to_path(directory / "ca.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(tls)
    with (
        Engine("keyed", tls=tls, prefix="/team") as keyed,
        Engine("forwarded", host="::1") as forwarded,
        Engine("stranger", tls=tls) as stranger,
    ):
        config = {
            "upstreams": [
                {"url": f"https://localhost:{keyed.port}/team/v1/", "api_key": "engine-key", "ca_file": "ca.pem"},
                {"url": f"[::1]:{forwarded.port}", "forward_client_key": True},
                {"url": stranger.url, "models": ["stranger"]},
            ],
            "api_keys": [{"name": "ada", "key": "secret-a"}],
            "http": {"tls_cert": "server.pem", "cors_origins": ["https://app.example"]},
            "log": {"access": True, "format": "json"},
        }
        with Fleet(directory, config=config) as fleet:
            wait_until(lambda: sum(worker["state"] == "healthy" for worker in fleet.status()["workers"]) == 2)
            trusting = ssl.create_default_context(cafile=directory / "ca.pem")
            with httpx.Client(base_url=f"https://127.0.0.1:{fleet.port}", verify=trusting, timeout=60) as client:
                yield fleet, client, {"keyed": keyed, "forwarded": forwarded, "stranger": stranger}


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer secret-b"}, {"authorization": "Basic secret-a"}])
@pytest.mark.parametrize(("method", "path"), [("POST", CHAT), ("GET", "/v1/models"), ("GET", "/v1/responses/x")])
def test_without_a_valid_key_every_route_is_refused(site, method, path, headers):
    reply = site[1].request(method, path, headers=headers, json=chat(model="keyed"))
    assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")


def test_health_needs_no_key(site):
    assert site[1].get("/health").status_code == 200


@pytest.mark.parametrize("headers", [KEY, {"x-api-key": "secret-a"}])
def test_an_engine_behind_tls_and_a_prefix_gets_its_own_key_and_not_the_clients(site, headers):
    _, client, engines = site
    stream = Stream(client.post(CHAT, headers=headers, json=chat(model="keyed", stream=True)).content)
    seen = engines["keyed"].seen[-1]
    assert (stream.text, seen.path) == (expected_text("Hello", 16), f"/team{CHAT}")
    assert seen.headers.get_all("authorization") == ["Bearer engine-key"]
    assert "secret-a" not in str(seen.headers)


def test_an_engine_on_ipv6_gets_the_clients_key_where_that_is_configured(site):
    _, client, engines = site
    assert client.post(CHAT, headers=KEY, json=chat(model="forwarded")).status_code == 200
    assert engines["forwarded"].seen[-1].headers["authorization"] == KEY["authorization"]


def test_an_engine_with_an_untrusted_certificate_gets_no_request(site):
    _, client, engines = site
    assert client.post(CHAT, headers=KEY, json=chat(model="stranger")).status_code == 503
    assert engines["stranger"].seen == []


def test_with_several_models_a_request_must_name_one(site):
    reply = site[1].post(CHAT, headers=KEY, json={"messages": []})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "model")
    assert {"keyed", "forwarded"} <= {card["id"] for card in site[1].get("/v1/models", headers=KEY).json()["data"]}


def test_cors_lets_in_the_listed_origins_only(site):
    client, asking = site[1], {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    allowed = client.options(CHAT, headers={"origin": "https://app.example", **asking})
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (204, "x-a")
    refusal = client.post(CHAT, headers={"origin": "https://app.example"})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, "https://app.example")
    other = client.options(CHAT, headers={"origin": "https://other.example", **asking})
    assert "access-control-allow-origin" not in other.headers


def test_the_access_log_has_ids_and_no_prompt_or_key(site):
    fleet, client, _ = site
    reply = client.post(CHAT, headers={**KEY, "x-request-id": 'a"b'}, json=chat("private words", model="keyed"))
    number = reply.headers["x-fleet-request-id"]
    line = wait_until(lambda: next((line for line in fleet.log().splitlines() if number in line), None), "the line")
    wanted = {"request_id": number, "client_request_id": 'a"b', "tenant": "ada", "status": 200, "model": "keyed"}
    assert wanted.items() <= json.loads(line).items()
    assert not any(text in fleet.log() for text in ("private words", "secret-a", "engine-key"))


def test_plain_http_on_the_tls_port_is_dropped_and_harms_nothing(site):
    fleet, client, _ = site
    with pytest.raises(openai.APIConnectionError):
        fleet.openai().models.list()
    assert client.get("/health").status_code == 200
