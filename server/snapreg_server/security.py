"""Who may do what. The gRPC and the HTTP port both ask `Security.authorize`."""

import base64
import json
import ssl
from hashlib import sha256
from itertools import takewhile
from pathlib import Path

from snapreg._common.addresses import Endpoint
from snapreg._common.credentials import TOKEN, TOKEN_RULE, Certificates
from snapreg.errors import PermissionDenied, Unauthenticated
from snapreg_server.errors import SetupError

_SHORTEST_TOKEN = 24
_FEWEST_DIFFERENT_CHARACTERS = 8


class Security:
    def __init__(self, certificates: Certificates, token_file: Path | None) -> None:
        """Reads and checks every file, so that a mistake stops the server before it listens."""
        self.certificates = certificates
        self.tls = _tls_context(certificates) if any(certificates) else None
        self._roles = _read_tokens(token_file) if token_file else {}

    def __str__(self) -> str:
        measures = {
            "TLS": self.tls,
            "client certificates": self.certificates.ca,
            "tokens": self._roles,
        }
        return ", ".join(name for name, used in measures.items() if used) or "none"

    def protects(self, listen: Endpoint) -> bool:
        return listen.is_loopback or bool(self.tls and (self._roles or self.certificates.ca))

    def authorize(self, header: str, *, writes: bool) -> None:
        """`header` is the call's `authorization`. TLS has already checked its certificate."""
        if not self._roles:
            return
        # Only digests are compared, so the time taken says nothing about any token.
        role = self._roles.get(sha256(_token_in(header)).digest())
        if role is None:
            problem = "does not know this token" if header else "needs a token"
            raise Unauthenticated(
                f"the registry {problem}; set SNAPREG_TOKEN to one from its token file"
            )
        if writes and role != "write":
            raise PermissionDenied("this token may only read; use one with the write role")


def _token_in(header: str) -> bytes:
    scheme, _, value = header.partition(" ")
    match scheme.lower():
        case "bearer":
            return value.strip().encode(errors="replace")
        case "basic":  # what a browser sends, with any user name
            try:
                return base64.b64decode(value).partition(b":")[2].strip()
            except ValueError:
                pass
    return b""


def _tls_context(certificates: Certificates) -> ssl.SSLContext:
    if not (certificates.cert and certificates.key):
        raise SetupError("TLS needs both --tls-cert and --tls-key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED if certificates.ca else ssl.CERT_NONE
    certificates.load_into(context)
    return context


def _read_tokens(path: Path) -> dict[bytes, str]:
    """Each token's role, by its digest. No error quotes the file."""
    try:
        data = path.read_bytes()
    except OSError as error:
        # Nor a path that leads nowhere, which may be a token given in its place.
        raise SetupError(f"cannot read the file named by --token-file: {error.strerror}") from None
    roles: dict[bytes, str] = {}
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    for number, line in enumerate(lines, 1):
        if words := list(takewhile(lambda word: not word.startswith("#"), line.split())):
            role = words[0].lower()
            if problem := _problem_with(role, words[1:]):
                raise SetupError(f"{path}, line {number}: {problem}")
            if roles.setdefault(sha256(words[1].encode()).digest(), role) != role:
                raise SetupError(f"{path}, line {number}: this token already has the other role")
    if not roles:
        raise SetupError(f"{path} holds no token; add a line `write TOKEN`")
    return roles


def _problem_with(role: str, rest: list[str]) -> str | None:
    if role not in ("read", "write") or len(rest) != 1:
        return "expected `read TOKEN` or `write TOKEN`"
    (token,) = rest
    if not TOKEN.fullmatch(token):
        return TOKEN_RULE
    if len(token) < _SHORTEST_TOKEN or len(set(token)) < _FEWEST_DIFFERENT_CHARACTERS:
        return (
            f"the token is too easy to guess; use at least {_SHORTEST_TOKEN} random characters, "
            "as from `openssl rand -hex 32`"
        )
    return None
