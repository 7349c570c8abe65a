"""A channel whose unary calls travel over Exchange, so that one test can try both ways."""

import grpc
import pytest

from snapreg.v1 import registry_pb2 as rpc

PATH = "/snapreg.v1.RegistryService/Exchange"


def open_exchange(channel, requests, **options):
    serialize, parse = rpc.ExchangeRequest.SerializeToString, rpc.ExchangeResponse.FromString
    return channel.stream_stream(PATH, serialize, parse)(requests, **options)


class OverExchange:
    def __init__(self, channel):
        self._channel = channel

    def __getattr__(self, name):
        return getattr(self._channel, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._channel.close()

    def unary_unary(self, path, request_serializer=bytes, response_deserializer=bytes, **_):
        def future(request, **options):
            wrapped = rpc.ExchangeRequest(
                method=path.rpartition("/")[2], request=request_serializer(request)
            )
            stream = open_exchange(self._channel, iter([wrapped]), **options)
            return _Future(stream, response_deserializer)

        def call(request, **options):
            return future(request, **options).result()

        call.future = future
        return call


class _Future:
    def __init__(self, stream, parse):
        self._stream, self._parse, self.cancel = stream, parse, stream.cancel

    def result(self):
        (answer,) = self._stream
        if answer.reason:
            raise _Refused(answer)
        return self._parse(answer.response)


class _Refused(grpc.RpcError):
    def __init__(self, answer):
        self.code = lambda: grpc.StatusCode[answer.code]
        self.details = lambda: answer.message
        self.trailing_metadata = lambda: [("snapreg-reason", answer.reason)]


TRANSPORTS = {"unary": lambda channel: channel, "stream": OverExchange}
both_transports = pytest.mark.parametrize("transport", TRANSPORTS)
