import ssl

import trustme

from ipc.tls import client_context


def test_a_ca_file_is_read_again_only_after_it_has_been_replaced(tmp_path):
    path = tmp_path / "ca.pem"
    trustme.CA().cert_pem.write_to_path(path)
    first = client_context(str(path))
    assert client_context(str(path)) is first

    renewed = trustme.CA().cert_pem
    renewed.write_to_path(path)
    trusted = client_context(str(path)).get_ca_certs(binary_form=True)
    assert trusted == [ssl.PEM_cert_to_DER_cert(renewed.bytes().decode())]
