import ssl

import trustme

from tests.support.engine import Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.http import CHAT, chat


def issue(directory, tls):
    """Gives the engine a certificate from a new CA, and writes that CA over the old one."""
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(directory / "ca.pem")


def test_frontends_trust_a_ca_file_that_is_replaced_in_place(tmp_path):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    issue(tmp_path, tls)
    with Engine(tls=tls) as engine:
        config = {"upstreams": [{"url": f"https://127.0.0.1:{engine.port}", "ca_file": "ca.pem"}]}
        with Fleet(tmp_path, config=config) as fleet:

            def both_frontends_answer():
                replies = [fleet.http.post(CHAT, json=chat(), headers={"connection": "close"}) for _ in range(12)]
                return len({reply.headers["x-fleet-frontend"] for reply in replies if reply.status_code == 200}) == 2

            wait_until(both_frontends_answer, "both frontends to reach the engine")
            engine.__exit__()
            issue(tmp_path, tls)
            engine.__enter__()
            wait_until(both_frontends_answer, "both frontends to trust the new CA")
