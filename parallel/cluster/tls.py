"""Mutual TLS among a job's ranks, from one secret that they share.

Each rank derives the same private key from that secret, and signs its own certificates with it. So a launcher
hands over one variable, and the hosts need no folder in common.
"""

import datetime
import hashlib
import os
import secrets
import ssl
import sys
import tempfile
from typing import IO

from treadle.errors import InputError

KEY = "TREADLE_JOB_KEY"
"""The variable that holds the secret. Other users can read a command line, but not an environment."""
PEER = "treadle://job/"
"""The name in every rank's certificate, in place of a host's."""

_SHORTEST = 32
_open_files: list[IO[bytes]] = []  # gRPC reads them again for as long as the job runs.


def new_key() -> dict[str, str]:
    """What to add to the environment of every rank of one job."""
    return {KEY: secrets.token_hex(32)}


class Credentials:
    """The paths of PEM files that only this user can read, and that end with this process."""

    def __init__(self, secret: str) -> None:
        if len(secret) < _SHORTEST:
            raise InputError(
                f"{KEY} has under {_SHORTEST} characters, so it could be guessed. Set it to the output of "
                "`openssl rand -hex 32`."
            )
        self.key, self.certificate, self.authority = map(_private_file, _issue(secret))

    def context(self, *, server: bool) -> ssl.SSLContext:
        """For a connection on which each side refuses a peer that lacks the secret."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(self.certificate, self.key)
        context.load_verify_locations(self.authority)
        return context


def _issue(secret: str) -> tuple[bytes, bytes, bytes]:
    """The private key, a rank's certificate, and that of the authority which signs it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    # 31 bytes always lie below the curve's order.
    number = 1 + int.from_bytes(hashlib.sha256(os.fsencode(secret)).digest()[:31])
    key = ec.derive_private_key(number, ec.SECP256R1())
    authority = x509.Name.from_rfc4514_string("CN=Treadle job")

    def certificate(subject: x509.Name, extension: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=authority,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            # The key ends with the job, and the hosts' clocks need not agree.
            not_valid_before=datetime.datetime(1970, 1, 1),
            not_valid_after=datetime.datetime(9999, 1, 1),
        )
        signed = builder.add_extension(extension, critical=True).sign(key, hashes.SHA256())
        return signed.public_bytes(Encoding.PEM)

    name = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(f"{PEER}rank")])
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        certificate(x509.Name.from_rfc4514_string("CN=Treadle rank"), name),
        certificate(authority, x509.BasicConstraints(ca=True, path_length=0)),
    )


def _private_file(content: bytes) -> str:
    """On Linux it has no name on any disk, so even a killed rank leaves nothing behind."""
    file: IO[bytes]
    if sys.platform == "linux":
        file = os.fdopen(os.memfd_create("treadle-tls"), "wb")
        path = f"/proc/self/fd/{file.fileno()}"
    else:
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115 (It stays open.)
        path = file.name
    file.write(content)
    file.flush()
    _open_files.append(file)
    return path
