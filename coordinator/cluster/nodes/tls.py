"""Mutual TLS with no PKI: every node derives the same key and certificate from the cluster's secret."""

import datetime
import hashlib
import ssl

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from coordinator.net.client import load_identity


def contexts(cluster: str, secret: str) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Returns a client's context and a server's. Each trusts that one certificate and nothing else."""
    # Stretch the secret, since anyone who connects sees the public key and can test guesses against it.
    seed = hashlib.scrypt(secret.encode(), salt=f"fleet node link {cluster}".encode(), n=2**14, r=8, p=1, dklen=32)
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fleet")])
    # The certificate is valid at any time, so that a wrong clock cannot split a cluster.
    # Ed25519 signatures are deterministic, so every node makes the same certificate.
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
    )
    certificate = builder.sign(key, None).public_bytes(Encoding.PEM)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for context in client, server:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.load_verify_locations(cadata=certificate.decode())
        load_identity(context, certificate + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return client, server
