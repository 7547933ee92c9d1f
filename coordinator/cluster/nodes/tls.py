"""Mutual TLS with no PKI: every node derives the same key and certificate from the cluster's secret."""

import datetime
import hashlib
import ssl

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from coordinator.cluster.http import load_identity


def contexts(cluster: str, secret: str) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """A client's and a server's. Each trusts that one certificate and nothing else."""
    # Stretched, since anyone who connects sees the public key and can test guesses against it.
    seed = hashlib.scrypt(secret.encode(), salt=f"fleet node link {cluster}".encode(), n=2**14, r=8, p=1, dklen=32)
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fleet")])
    # Valid at any time, so that a wrong clock cannot split a cluster. Ed25519 signs alike on every node.
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
    )
    certificate = builder.sign(key, None).public_bytes(Encoding.PEM)
    client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for context in client, server:
        context.check_hostname = False
        context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
        context.load_verify_locations(cadata=certificate.decode())
        load_identity(context, certificate + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return client, server
