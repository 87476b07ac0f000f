"""A box's own certificate authority. Its key stays in this process's memory, and only that box trusts it."""

import functools
import hashlib
import os
import secrets
import ssl
import tempfile
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ..hosts import address_of
from ..loopback import LOCALHOST, SPELLINGS

_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=True,
    key_cert_sign=True,
    crl_sign=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


class Authority:
    """Issues the certificates with which the proxy reads TLS traffic to a secret's hosts."""

    def __init__(self, box_id: str) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"sandlot {box_id}"[:64])
        self.certificate = (
            self._draft(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_SIGNS_CERTIFICATES, critical=True)
            .sign(self._key, hashes.SHA256())
            .public_bytes(_PEM)
        )
        self.name_hash = _hash(f"sandlot {box_id}"[:64])
        """What OpenSSL calls the certificate's file in a folder of them."""
        # Bounded, because under a wildcard the box chooses the names.
        self.context_for = functools.lru_cache(maxsize=64)(self._make_context)

    def _make_context(self, host: str) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        # A client may have called localhost by any of its names.
        names = x509.SubjectAlternativeName(map(_subject, SPELLINGS if host in LOCALHOST else [host]))
        certificate = (
            self._draft(_name("sandlot proxy"), key)
            .add_extension(names, critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # The ssl module only loads a key from a file, so the key is encrypted for its moment there.
        password = secrets.token_hex(32).encode()
        locked = serialization.BestAvailableEncryption(password)
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "chain.pem")
            with open(path, "wb") as file:
                file.write(certificate.public_bytes(_PEM))
                file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, locked))
            context.load_cert_chain(path, password=password)
        return context

    def _draft(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        return x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=365),
        ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _subject(host: str) -> x509.GeneralName:
    address = address_of(host)
    return x509.IPAddress(address) if address else x509.DNSName(host)


def _hash(name: str) -> str:
    # Of the name in lower case, without the two bytes that start its DER sequence.
    digest = hashlib.sha1(_name(name.lower()).public_bytes()[2:], usedforsecurity=False).digest()
    return digest[3::-1].hex()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
