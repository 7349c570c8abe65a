"""Makes a mutation safe to retry: a repeated request id gets the first answer."""

import hashlib
from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from snapreg.errors import InvalidArgument
from snapreg_server.store import history
from snapreg_server.store.transaction import Transaction

Answer = Message | bytes  # bytes are a response that is already serialized


def serialized(answer: Answer) -> bytes:
    return answer if isinstance(answer, bytes) else answer.SerializeToString()


def fingerprint_of(request: Message) -> bytes:
    asked = request.DESCRIPTOR.name.encode() + request.SerializeToString(deterministic=True)
    return hashlib.blake2b(asked, digest_size=8).digest()


def once(
    rule: Callable[[Transaction, Any], Answer],
    request: Any,
    tx: Transaction,
    fingerprint: bytes = b"",
) -> Answer:
    """Give the `fingerprint` if the request has been changed since it came."""
    request_id = getattr(request, "request_id", "")
    if not request_id:
        return rule(tx, request)
    fingerprint = fingerprint or fingerprint_of(request)
    if earlier := history.answer_to(tx, request_id):
        if earlier[0] != fingerprint:
            raise InvalidArgument("request_id: it was already used for a different request")
        return bytes(earlier[1])
    answer = serialized(rule(tx, request))
    history.add_answer(tx, request_id, fingerprint, answer)
    return answer
