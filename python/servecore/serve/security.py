"""The bearer token and the TLS files, which are the same for every protocol."""

import dataclasses
import hmac
import ssl
from pathlib import Path


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Tls:
    """PEM files. With `client_ca`, a client must show a certificate that it has signed."""

    cert: Path
    key: Path
    client_ca: Path | None = None

    def context(self) -> ssl.SSLContext:
        """Raises ValueError, which names the files, if they cannot be used."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")  # or OpenSSL would prompt
        except OSError as error:
            raise ValueError(
                f"cannot use {self.cert} and {self.key} as a certificate and its unencrypted key, "
                f"in PEM: {error}"
            ) from None
        if self.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self.client_ca)
            except OSError as error:
                raise ValueError(
                    f"cannot read certificates from {self.client_ca}: {error}"
                ) from None
        return context


def is_authorized(token: bytes, header: bytes | None) -> bool:
    """Whether the value of an Authorization header is "Bearer" and this token."""
    scheme, _, given = (header or b"").partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token)
