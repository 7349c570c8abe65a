"""S3 as served by moto on loopback, for this process and its children."""

import threading
from contextlib import contextmanager

import fsspec
import pytest

from tests.support import needs


@contextmanager
def moto_bucket():
    needs.package("s3fs")
    server = needs.package("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("FSSPEC_S3_ENDPOINT_URL", endpoint)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        fsspec.filesystem("s3").mkdir("datasets")
        yield "s3://datasets"
    server.stop()


@contextmanager
def gateway(intercept):
    """Another endpoint of the same moto. `intercept` may change a request, or give its answer."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)

    def app(environ, respond):
        if answer := intercept(Request(environ)):
            status, body = answer
            return Response(body, status, content_type="application/xml")(environ, respond)
        return moto(environ, respond)

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield {"endpoint_url": f"http://127.0.0.1:{server.port}"}
    finally:
        server.shutdown()
