"""Reading a kubeconfig."""

import ssl

import yaml

from coordinator.cluster.discovery.kubeconfig import find_access


def test_the_server_is_verified_but_not_as_strictly_as_python_3_13_would(tmp_path, monkeypatch):
    def strict_context(cadata):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict_context)
    config = {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "old"}}],
        "clusters": [{"name": "old", "cluster": {"server": "https://127.0.0.1:1"}}],
    }
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    tls = find_access(str(tmp_path / "config"), {}).tls
    assert tls.verify_mode == ssl.CERT_REQUIRED
    assert not tls.verify_flags & ssl.VERIFY_X509_STRICT
