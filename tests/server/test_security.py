import asyncio
import base64
import logging
import pickle
import re
import signal
import ssl
import stat
import subprocess

import grpc
import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import snapreg
import snapreg.aio
from snapreg._common.addresses import Address
from snapreg._common.credentials import Certificates
from snapreg.errors import InvalidArgument, PermissionDenied, Unauthenticated, Unavailable
from snapreg_server.app import Settings
from snapreg_server.cli import main
from snapreg_server.errors import SetupError
from snapreg_server.rpc.dispatch import SERVICE
from snapreg_server.security import Security
from snapreg_server.testing import Server
from tests.support.calls import done, refused
from tests.support.exchange import TRANSPORTS, both_transports
from tests.support.processes import ServerProcess, free_port
from tests.support.web import get

WRITE = "w-0123456789abcdefghijklmn"
READ = "r-0123456789abcdefghijklmn"
LOOPBACK = Address("127.0.0.1", 0)
METHODS = [method for method in SERVICE.methods if not method.client_streaming]
READS = {"Watch"} | {
    method.name for method in SERVICE.methods if re.match("(Batch)?Lookup|Get|List", method.name)
}


def run(*arguments, **environment):
    return CliRunner().invoke(main, list(map(str, arguments)), env=environment)


def make_credentials(tmp_path_factory):
    directory = tmp_path_factory.mktemp("credentials") / "new"
    assert run("credentials", directory, "Registry.example", "192.0.2.7").exit_code == 0
    return directory


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return make_credentials(tmp_path_factory)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return make_credentials(tmp_path_factory)


@pytest.fixture(scope="module")
def token_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens"
    path.write_text(f"write {WRITE}\nread {READ}\n")
    return path


@pytest.fixture(scope="module")
def tls(ours):
    return {"tls_cert": ours / "server.pem", "tls_key": ours / "server.key"}


@pytest.fixture(scope="module")
def with_tokens(token_file):
    with Server(token_file=token_file) as server:
        yield server


@pytest.fixture(scope="module")
def with_tls(tls, token_file):
    with Server(token_file=token_file, **tls) as server:
        yield server


@pytest.fixture(scope="module")
def with_certificates(tls, ours):
    with Server(tls_client_ca=ours / "ca.pem", **tls) as server:
        yield server


@pytest.fixture(scope="module")
def channel(with_tokens):
    with grpc.insecure_channel(with_tokens.address) as channel:
        yield channel


def identity(directory):
    return {"client_cert": directory / "client.pem", "client_key": directory / "client.key"}


def basic(password):
    return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()


@both_transports
@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_every_rpc_checks_the_token_and_its_role_before_parsing(channel, method, transport):
    def call(header):
        path, data = f"/{SERVICE.full_name}/{method.name}", b"\xff not a message"
        options = {"timeout": 30, "metadata": header and [("authorization", header)]}
        if method.server_streaming:
            list(channel.unary_stream(path)(data, **options))
        else:
            TRANSPORTS[transport](channel).unary_unary(path)(data, **options)

    for header in (None, "Bearer ", f"Bearer {WRITE}x", f"Bearer {WRITE[:-1]}", WRITE, "Basic ?"):
        with refused("UNAUTHENTICATED") as caught:
            call(header)
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with refused("INVALID_ARGUMENT" if method.name in READS else "PERMISSION_DENIED"):
        call(f"Bearer {READ}")
    with refused("INVALID_ARGUMENT", "the request is not"):
        call(f"bearer {WRITE}")


def test_health_and_reflection_need_no_token(with_tokens, channel):
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == answer.SERVING
    assert SERVICE.full_name in ProtoReflectionDescriptorDatabase(channel).get_services()
    assert get(with_tokens, "/healthz").status == 200


def test_roles_through_the_client_over_tls(with_tls, ours):
    writer = with_tls.client(token=f"\ufeff{WRITE}\r\n", ca_cert=ours / "ca.pem")
    reader = with_tls.client(token=READ, ca_cert=str(ours / "ca.pem"))
    with reader.watch() as watch:
        with writer.claim("roles") as claim:
            claim.finalize(uri="/data", num_elements=1)
        assert next(watch).id == reader.lookup("roles").id == claim.snapshot.id
    with pytest.raises(PermissionDenied, match="write role"):
        reader.register(done("other"))
    with pytest.raises(Unauthenticated, match="SNAPREG_TOKEN"):
        with_tls.client(ca_cert=ours / "ca.pem").lookup("roles")


def test_asyncio_client_with_a_certificate(with_certificates, ours):
    async def job():
        options = {"ca_cert": ours / "ca.pem", **identity(ours)}
        async with snapreg.aio.Client(with_certificates.address, **options) as client:
            return await client.register(done("aio")), await client.lookup("aio")

    registered, found = asyncio.run(job())
    assert registered.id == found.id


def test_a_copy_keeps_the_settings_that_variables_gave(with_certificates, ours, monkeypatch):
    with monkeypatch.context() as shell:
        shell.chdir(ours)
        shell.setenv("SNAPREG_CA_CERT", "ca.pem")
        shell.setenv("SNAPREG_CLIENT_CERT", "client.pem")
        shell.setenv("SNAPREG_CLIENT_KEY", "client.key")
        pickled = pickle.dumps(with_certificates.client())
    with pickle.loads(pickled) as copy:
        assert copy.lookup("none") is None


def test_the_servers_variables_do_not_reach_a_client(with_tokens, ours, monkeypatch):
    for name in ("TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA"):
        monkeypatch.setenv(f"SNAPREG_{name}", str(ours / "server.pem"))
    monkeypatch.setenv("SNAPREG_INSECURE", "1")
    assert with_tokens.client(token=READ).lookup("none") is None
    with pytest.raises(InvalidArgument, match="clear text"):
        snapreg.Client("registry.example:7070", token=READ)


def test_tls_mismatches_name_their_cause(
    with_tokens, with_tls, with_certificates, ours, theirs, tls
):
    trusting = {"ca_cert": ours / "ca.pem"}
    with Server(listen=Address("127.0.0.2", 0), **tls) as unlisted:
        for server, options, cause in [
            (with_tls, {}, "needs TLS"),
            (with_tls, {"ca_cert": theirs / "ca.pem"}, "not from an authority"),
            (with_tls, {"tls": True}, "not from an authority"),
            (with_tokens, trusting, "does not use TLS"),
            (unlisted, trusting, "for another name"),
            (with_certificates, trusting, "client certificate"),
            (with_certificates, {**trusting, **identity(theirs)}, "client certificate"),
        ]:
            with pytest.raises(Unavailable, match=cause) as caught:
                server.client(timeout=0.6, **options).lookup("none")
            assert "Start one" not in str(caught.value)


def test_no_token_in_clear_text_beyond_loopback(ours, monkeypatch):
    """A client connects on first use, so none of these touches the network."""
    address = "127.0.0.1:7070,registry.example:7070"
    with pytest.raises(InvalidArgument, match=r"registry\.example:7070 in clear text") as caught:
        snapreg.Client(address, token=WRITE)
    assert WRITE not in str(caught.value)
    snapreg.Client(address).close()
    snapreg.Client(address, token=WRITE, ca_cert=ours / "ca.pem").close()
    snapreg.Client(address, token=WRITE, cleartext_token=True).close()
    monkeypatch.setenv("SNAPREG_CLEARTEXT_TOKEN", "True")
    snapreg.Client(address, token=WRITE).close()
    monkeypatch.setenv("SNAPREG_CLEARTEXT_TOKEN", "0")
    with pytest.raises(InvalidArgument, match="clear text"):
        snapreg.Client(address, token=WRITE)


@pytest.mark.parametrize("token", [f"write {WRITE}", f"{WRITE}\nx", f"{WRITE}é", WRITE * 200])
def test_client_refuses_a_token_unfit_for_a_header(token):
    with pytest.raises(InvalidArgument, match="only letters") as caught:
        snapreg.Client(token=token)
    assert WRITE not in str(caught.value)


def test_bad_pem_files_are_named(ours, theirs, tmp_path):
    key = serialization.load_pem_private_key((ours / "client.key").read_bytes(), None)
    locked = tmp_path / "locked.key"
    locked.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"passphrase"),
        )
    )
    (tmp_path / "empty").touch()
    for options, cause in [
        ({"ca_cert": tmp_path / "missing"}, "cannot read .*missing"),
        ({"ca_cert": tmp_path / "empty"}, "holds no certificate"),
        ({"ca_cert": ours / "tokens"}, "holds no certificate"),
        ({"client_cert": ours / "client.pem"}, "both or neither"),
        ({**identity(ours), "client_key": theirs / "client.key"}, "its own key"),
        ({**identity(ours), "client_key": locked}, "has a passphrase"),
        ({**identity(ours), "client_key": (ours / "client.key").read_text()}, "not the key itself"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            snapreg.Client(**options)


def test_pem_files_saved_on_windows(ours, tmp_path):
    for path in ours.iterdir():
        (tmp_path / path.name).write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    with Server(tls_cert=tmp_path / "server.pem", tls_key=tmp_path / "server.key") as server:
        assert server.client(ca_cert=tmp_path / "ca.pem").lookup("none") is None


@pytest.mark.parametrize("port", ["listen", "http"])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "registry.example"])
def test_beyond_loopback_needs_tls_and_authentication(port, host, tls, ours, token_file):
    """This is the check that runs before anything is bound."""

    def check(**settings):
        ports = {"listen": LOOPBACK, "http": LOOPBACK, port: Address(host, 7070)}
        return str(Settings("unused.db", **ports, **settings).security())

    for too_little in ({}, tls, {"token_file": token_file}):
        with pytest.raises(SetupError, match="--insecure"):
            check(**too_little)
    assert check(insecure=True) == "none"
    assert check(token_file=token_file, **tls) == "TLS, tokens"
    assert check(tls_client_ca=ours / "ca.pem", **tls) == "TLS, client certificates"
    with pytest.raises(SetupError, match="--tls-cert and --tls-key"):
        check(tls_client_ca=ours / "ca.pem", insecure=True)


def security_from(tmp_path, content):
    (tmp_path / "tokens").write_bytes(content)
    return Security(Certificates(None, None, None), tmp_path / "tokens")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_token_file_as_editors_save_it(tmp_path, encoding, end):
    lines = [f"WRITE\t{WRITE} ", "", "  # équipe", f" Read  {READ}  # for the scraper"]
    security = security_from(tmp_path, end.join(lines).encode(encoding))
    security.authorize(f"Bearer {WRITE}", writes=True)
    security.authorize(f"Bearer {READ}", writes=False)
    with pytest.raises(PermissionDenied):
        security.authorize(f"Bearer {READ}", writes=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (WRITE, "expected `read TOKEN`"),
        (f"{WRITE} write", "expected `read TOKEN`"),
        (f"admin {WRITE}", "expected `read TOKEN`"),
        (f"write {WRITE} {WRITE}", "expected `read TOKEN`"),
        (f'write "{WRITE}"', "a token has only"),
        (f"write {WRITE}#1", "a token has only"),
        ("write 0123456789", "the token is too easy"),
        ("write " + "0123" * 10, "the token is too easy"),
        (f"write {READ}", "this token already has the other role"),
    ],
)
def test_bad_token_lines_are_numbered_and_not_quoted(tmp_path, line, cause):
    with pytest.raises(SetupError, match=f"line 3: {cause}") as caught:
        security_from(tmp_path, f"read {READ}\n\n{line}\n".encode())
    assert "0123" not in str(caught.value).replace(str(tmp_path), "")


def test_a_token_file_without_tokens_does_not_open_the_server(tmp_path):
    with pytest.raises(SetupError, match="holds no token"):
        security_from(tmp_path, b"# none yet\n")


@pytest.mark.parametrize("path", ["/", "/metrics", "/nowhere", "/healthz/../metrics"])
def test_http_obeys_the_same_tokens(with_tokens, path):
    for header in ("", f"Bearer {READ}x", basic(READ + "x"), basic(""), "Basic é"):
        response = get(with_tokens, path, authorization=header)
        assert response.status == 401
        assert response.headers["www-authenticate"].startswith("Basic")
    for header in (f"Bearer {READ}", basic(READ), basic(WRITE)):
        status = get(with_tokens, path, authorization=header).status
        assert status == (200 if path in ("/", "/metrics") else 404)


def test_http_obeys_the_same_tls(with_certificates, ours, theirs):
    def browser(directory):
        context = ssl.create_default_context(cafile=ours / "ca.pem")
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        if directory:
            context.load_cert_chain(*identity(directory).values())
        return context

    assert get(with_certificates, "/metrics", tls=browser(ours)).status == 200
    for context in (None, browser(None), browser(theirs)):
        with pytest.raises(OSError):
            get(with_certificates, "/metrics", tls=context)


def test_loopback_http_refuses_foreign_hosts_and_foreign_scripts(with_tokens):
    hosts = {
        **dict.fromkeys(["localhost", "LOCALHOST:8080", "127.0.0.1:1", "[::1]", "[::1]:80"], 200),
        **dict.fromkeys(["other.example", "localhost.example:7071", "127.0.0.1.example", ""], 421),
    }
    for host, status in hosts.items():
        response = get(with_tokens, "/metrics", host=host, authorization=basic(READ))
        assert response.status == status, host
        assert response.headers["content-security-policy"].startswith("default-src 'none'; ")
        assert "; script-src 'self'; " in response.headers["content-security-policy"]
        assert response.headers["x-content-type-options"] == "nosniff"


def test_secrets_reach_no_log_error_or_repr(token_file, caplog):
    caplog.set_level(logging.DEBUG)
    with Server(token_file=token_file) as server:
        client = server.client(token=f"{WRITE}x")
        with pytest.raises(Unauthenticated) as wrong:
            client.lookup("none")
        with pytest.raises(PermissionDenied) as denied:
            server.client(token=READ).register(done("none"))
        page = get(server, "/%0Aforged%1B", authorization=f"Bearer {WRITE}x")
    assert "refused 'Exchange' from ipv4:127.0.0.1" in caplog.text
    assert r"refused '/\nforged\x1b' from 127.0.0.1" in caplog.text
    shown = [caplog.text, page.text, wrong.value, denied.value, client, client._session.settings]

    database = f"postgresql://snapreg:{WRITE}@127.0.0.1:{free_port()}/none?sslpassword={WRITE}"
    shown.append(Settings(database, LOOPBACK, LOOPBACK))
    for flag, value in {"--database": database, "--token-file": WRITE}.items():
        result = run("serve", "--listen", LOOPBACK, "--http", LOOPBACK, flag, value)
        assert result.output.startswith("Error: ")
        shown.append(result.output)
    assert "0123456789abcdef" not in repr(shown) + caplog.text


def test_credentials_are_private_and_never_overwritten(ours, theirs, tmp_path):
    before = {path: path.read_bytes() for path in ours.iterdir()}
    assert {stat.S_IMODE(path.stat().st_mode) for path in before} == {0o600}
    assert "Name a new directory" in run("credentials", ours).output
    assert before == {path: path.read_bytes() for path in ours.iterdir()}
    assert (ours / "tokens").read_text() != (theirs / "tokens").read_text()
    assert "without a port" in run("credentials", tmp_path / "new", "host:7070").output
    assert not (tmp_path / "new").exists()


def test_from_nothing_to_a_secured_server(ours, tmp_path, monkeypatch):
    monkeypatch.setenv("SNAPREG_TLS_CERT", str(ours / "server.pem"))
    monkeypatch.setenv("SNAPREG_TLS_KEY", str(ours / "server.key"))
    monkeypatch.setenv("SNAPREG_TOKEN_FILE", str(ours / "tokens"))
    monkeypatch.setenv("SNAPREG_CA_CERT", str(ours / "ca.pem"))
    monkeypatch.setenv("SNAPREG_TOKEN", token := (ours / "tokens").read_text().split()[1])
    with ServerProcess(tmp_path / "snapreg.db", stderr=subprocess.PIPE) as server:
        with snapreg.Client(server.address.replace("127.0.0.1", "localhost")) as client:
            assert client.register(done("secured")).id == client.lookup("secured").id
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0
        log = server.process.stderr.read()
    assert re.match(
        r"snapreg is serving on \S+, dashboard https://127\.0\.0\.1:\d+/", server.banner
    )
    assert re.search("started: .* security: TLS, tokens\n.*stopping\n.*stopped\n", log, re.DOTALL)
    assert token not in log + server.banner
