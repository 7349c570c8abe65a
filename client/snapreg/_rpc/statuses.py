"""Turns gRPC's errors into ours."""

import re
from typing import Any

import grpc

from snapreg import errors


class Unreachable(errors.Unavailable):
    """No server answered, as opposed to one that answered with a problem."""


# What a failure to connect means. gRPC tells these apart only in its text.
_TLS_MISMATCHES = {
    "WRONG_VERSION_NUMBER": "the server does not use TLS, and this client does; unset "
    "SNAPREG_CA_CERT and SNAPREG_TLS, or give the server a certificate",
    "CERTIFICATE_VERIFY_FAILED": "the server's TLS certificate has expired or is not from an "
    "authority that this client trusts; set SNAPREG_CA_CERT to the one that signed it",
    "Hostname Verification|not in peer certificate": "the server's TLS certificate is for "
    "another name; use an address that it lists",
    "Socket closed|Connection reset|Broken pipe|_ALERT_": "the server hung up at once, as it does "
    "if it needs TLS (set SNAPREG_CA_CERT) or a client certificate that it trusts (set "
    "SNAPREG_CLIENT_CERT and SNAPREG_CLIENT_KEY), and as a proxy does if its server is down",
}
# The status with which a reverse proxy, or one named by `https_proxy`, turned a call away.
_HTTP_STATUS = re.compile(r"(?:http2 header with status:|proxy returned response code) (\d+)")
_PROXY_REFUSALS: dict[int, tuple[type[errors.Error], str]] = {
    401: (errors.Unauthenticated, "it wants credentials; check SNAPREG_TOKEN"),
    403: (errors.PermissionDenied, "it forbids this call"),
    407: (errors.Unauthenticated, "it wants credentials of its own"),
    413: (
        errors.InvalidArgument,
        "the request is too large for it; raise its limit to 32 MiB "
        "(in nginx, client_max_body_size)",
    ),
}
_WORTH_RETRYING = (408, 425, 429, 499)
_REFUSED_CODES = {grpc.StatusCode.UNAUTHENTICATED: 401, grpc.StatusCode.PERMISSION_DENIED: 403}


def translated(error: Any) -> errors.Error:
    """Our error for a `grpc.RpcError`."""
    code = error.code()
    details = error.details() or code.name
    for key, reason in error.trailing_metadata() or ():
        if key == errors.REASON_TRAILER:
            return errors.for_reason(reason)(details)
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return errors.Error(
            f"the server is not snapreg, or is older than this client ({details}). "
            "Check the address, or upgrade the server."
        )
    if refusal := _proxy_refusal(code, details):
        return refusal
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:  # from gRPC itself, or a proxy
        too_large = re.search("larger than max|exceeds (soft |hard )?limit", details)
        return (errors.InvalidArgument if too_large else errors.Overloaded)(details)
    if code == grpc.StatusCode.CANCELLED:  # also how gRPC sheds a flood of calls
        return errors.Unavailable("the call was dropped; the server is overloaded or stopping")
    _, never_connected, cause = details.rpartition("last error: ")
    for signs, meaning in _TLS_MISMATCHES.items():
        if never_connected and re.search(signs, cause):
            return errors.Unavailable(f"{meaning} ({cause})")
    return Unreachable(cause)


def _proxy_refusal(code: grpc.StatusCode, details: str) -> errors.Error | None:
    """snapreg's own refusals carry a reason, so one without is a proxy's."""
    found = _HTTP_STATUS.search(details)
    status = int(found[1]) if found else _REFUSED_CODES.get(code, 0)
    if not 300 <= status < 500 or status in _WORTH_RETRYING:
        return None
    kind, meaning = _PROXY_REFUSALS.get(status, (errors.Error, "see that it passes gRPC on"))
    return kind(f"a proxy in front of the registry answered {status}: {meaning} ({details})")
