"""Reads Prometheus' exporter-toolkit web configuration. What is not implemented is refused."""

from __future__ import annotations

import os
import re
import ssl
from typing import Any, Literal

from msgspec import Struct, field

from exporter.config import document
from exporter.util import user_files
from exporter.util.errors import UserError, describe

VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
CLIENT_AUTH = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
HEADERS = (
    "Content-Security-Policy",
    "Strict-Transport-Security",
    "X-Content-Type-Options",
    "X-Frame-Options",
    "X-XSS-Protection",
)
BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|1[0-5])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")


def _refuse(section: Struct, *names: str) -> None:
    for name in names:
        if getattr(section, name):
            raise ValueError(f"{name}: not implemented, so it would not protect you; remove it")


class Tls(Struct, frozen=True):
    cert_file: str = ""
    key_file: str = ""
    client_auth_type: Literal["NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert"] = (
        "NoClientCert"
    )
    client_ca_file: str = ""
    client_allowed_sans: tuple[str, ...] = ()
    min_version: Literal["TLS12", "TLS13"] = "TLS12"
    max_version: Literal["TLS12", "TLS13"] = "TLS13"
    prefer_server_cipher_suites: bool = True
    cert: Any = None
    key: Any = None
    client_ca: Any = None
    cipher_suites: Any = None
    curve_preferences: Any = None

    def __post_init__(self) -> None:
        _refuse(self, "cert", "key", "client_ca", "cipher_suites", "curve_preferences")
        verifying = self.client_auth_type != "NoClientCert"
        for name in ("cert_file", "key_file", *(("client_ca_file",) if verifying else ())):
            if not getattr(self, name):
                raise ValueError(f"{name}: is missing")
        for name in ("client_ca_file", "client_allowed_sans"):
            if getattr(self, name) and not verifying:
                raise ValueError(f"{name}: has no effect until client_auth_type asks for certificates")
        if self.min_version > self.max_version:
            raise ValueError("min_version: is above max_version")


class Http(Struct, frozen=True):
    """`http2` is no protection, and a client that offers it is served HTTP/1.1."""

    http2: bool = True
    headers: dict[str, str] = {}

    def __post_init__(self) -> None:
        for name, value in self.headers.items():
            if name.lower() not in map(str.lower, HEADERS):
                raise ValueError(f"headers.{name}: cannot be set; choose from {', '.join(HEADERS)}")
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"headers.{name}: must be one line of ASCII")


class WebConfig(Struct, frozen=True):
    tls_server_config: Tls | None = None
    http_server_config: Http = field(default_factory=Http)
    basic_auth_users: dict[str, str] = {}
    rate_limit: Any = None

    def __post_init__(self) -> None:
        _refuse(self, "rate_limit")
        for user, hashed in self.basic_auth_users.items():
            if not BCRYPT.fullmatch(hashed):
                raise ValueError(
                    f"basic_auth_users.{user}: not a bcrypt hash of cost 4 to 15; make one with htpasswd -nB"
                )


class Loaded(Struct, frozen=True):
    config: WebConfig
    tls: ssl.SSLContext | None = None
    files: tuple[str, ...] = ()


def load(path: str) -> Loaded:
    config: WebConfig = document.convert(document.read(path), WebConfig, path)
    tls = config.tls_server_config
    if tls is None:
        return Loaded(config, files=(path,))
    given = tls.cert_file, tls.key_file, tls.client_ca_file
    files = [os.path.join(os.path.dirname(path), name) for name in given if name]
    for file in files:
        user_files.read_small(file)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.maximum_version = VERSIONS[tls.min_version], VERSIONS[tls.max_version]
    context.verify_mode = CLIENT_AUTH[tls.client_auth_type]
    if not tls.prefer_server_cipher_suites:
        context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
    try:
        # The empty password keeps OpenSSL from asking for one at the terminal.
        context.load_cert_chain(files[0], files[1], password="")
        for file in files[2:]:
            context.load_verify_locations(file)
    except OSError as error:
        raise UserError(
            f"{path}: cannot use {', '.join(files)} as PEM files with a plain key: {describe(error)}"
        ) from None
    return Loaded(config, context, (path, *files))
