"""https on loopback, with a self-signed certificate."""

import datetime
import ipaddress
import select
import socket
import socketserver
import ssl
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_HANDSHAKE = b"\x16"


def make_certificate(folder):
    """Writes `public.crt` and `private.key`, as MinIO names them, for 127.0.0.1. Returns the first."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=shardtool tests")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem, folder = serialization.Encoding.PEM, Path(folder)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "private.key").write_bytes(private)
    (folder / "public.crt").write_bytes(certificate.public_bytes(pem))
    return folder / "public.crt"


@contextmanager
def https_front(endpoint, certificate, http2_endpoint=None):
    """Yields an https URL for a plain server. Clients of HTTP/2, such as gRPC, go to `http2_endpoint`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("private.key"))
    context.set_alpn_protocols(["http/1.1", "h2"] if http2_endpoint else ["http/1.1"])

    def serve(client, *_):
        with suppress(OSError), ExitStack() as sockets:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            target = endpoint
            # The server does not know of the front, so its own links to this port begin with http://.
            if client.recv(1, socket.MSG_PEEK) == _HANDSHAKE:
                client = sockets.enter_context(context.wrap_socket(client, server_side=True))
                target = http2_endpoint if client.selected_alpn_protocol() == "h2" else endpoint
            _relay(client, sockets.enter_context(socket.create_connection(("127.0.0.1", urlsplit(target).port))))

    with _Server(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512


def _relay(client, server):
    ends = {client.fileno(): (client, server), server.fileno(): (server, client)}
    poller = select.poll()
    for descriptor in ends:
        poller.register(descriptor, select.POLLIN)
    while True:
        for descriptor, _ in poller.poll():
            source, target = ends[descriptor]
            if not (data := source.recv(2**16)):  # more than a TLS record, so none is left where poll cannot see it
                return
            target.sendall(data)
