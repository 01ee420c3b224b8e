import socket
from contextlib import ExitStack

import pytest

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.serve import guard, server
from tests.rig import until

TOKEN = "a-token-for-tests"


def begin_upload(stack, client, length):
    """Sends only the head of a request."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60))
    head = f"Host: localhost\r\nContent-Type: multipart/form-data; boundary=x\r\nContent-Length: {length}"
    connection.sendall(f"POST /api/predict HTTP/1.1\r\n{head}\r\n\r\n".encode())
    return connection


def test_a_token_guards_all_but_the_empty_page(serve, exported, photos):
    served = serve(exported, photos / "test/gear/000.jpg", token=TOKEN)
    client, right = served.client, {"Authorization": f"Bearer {TOKEN}"}
    described = client.get("/openapi.json", headers=right).json()["paths"]
    assert "/api/picture.jpg" in described and TOKEN not in served.server.link
    for path, methods in described.items():
        for method in methods:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer ä".encode()}):
                assert client.request(method, path, headers=headers).status_code == 401, path
    assert client.get("/api/picture.jpg", headers=right | {"Host": "device.test"}).status_code == 200
    assert "/" in guard.PAGE and {client.get(path).status_code for path in guard.PAGE} == {200}


def test_beyond_loopback_a_token_is_made(serve, exported, monkeypatch):
    assert [guard.is_loopback(host) for host in ("0.0.0.0", "::", "192.0.2.1", "127.0.0.1.test")] == [False] * 4
    assert serve(exported).server.token is None
    monkeypatch.setattr(server, "is_loopback", lambda _: False)  # so that the test itself listens on no network
    served = serve(exported)
    token = served.server.link.partition("#token=")[2]
    assert len(token) >= 20 and served.client.get("/api/status").status_code == 401
    assert served.client.get("/api/status", headers={"Authorization": f"Bearer {token}"}).status_code == 200


def test_other_sites_can_neither_read_nor_drive_it(serve, model):
    client = serve(model).client
    own = str(client.base_url).rstrip("/")
    for headers in (
        {"Origin": "http://other.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.test", "Origin": "http://rebound.test"},
    ):
        assert client.get("/api/classes", headers=headers).status_code == 403
        assert client.post("/api/classes/undo", headers=headers).status_code == 403
    assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]
    assert client.post("/api/classes/undo", headers={"Origin": own}).status_code == 200
    assert client.get("/api/classes", headers={"Host": "[::1]:80"}).status_code == 200


def test_a_large_upload_is_refused_whether_or_not_it_says_so(serve, exported):
    client = serve(exported).client
    with ExitStack() as stack:
        assert b" 413 " in begin_upload(stack, client, 2**30).recv(100)
    head = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'
    chunks = iter([head, *[bytes(guard.MIB)] * 33])
    response = client.post("/api/predict", content=chunks, headers={"content-type": "multipart/form-data; boundary=x"})
    assert response.status_code == 413 and "32 MiB" in response.text


def test_a_full_queue_refuses_uploads_only_and_empties_again(serve, exported, photos):
    client, files = serve(exported).client, {"image": (photos / "test/gear/000.jpg").read_bytes()}
    with ExitStack() as stack:
        for _ in range(guard.MAX_PENDING):
            begin_upload(stack, client, 1000)
        until(lambda: client.post("/api/predict", files=files).status_code == 429)
        assert client.get("/healthz").status_code == 200
        assert client.post("/api/classes/forget", json={"name": "nothing"}).status_code == 400
    until(lambda: client.post("/api/predict", files=files).status_code == 200)


def test_a_sender_that_goes_quiet_loses_its_place(serve, exported, monkeypatch):
    monkeypatch.setattr(guard, "SENDER_PATIENCE", 0.1)
    with ExitStack() as stack:
        assert b" 408 " in begin_upload(stack, serve(exported).client, 1000).recv(100)


@pytest.mark.parametrize("address, token", [("web", None), ("99999", None), ("localhost:", None), ("0", "short")])
def test_a_bad_address_or_token_is_named(serve, exported, address, token):
    with pytest.raises(EdgeCilError, match="token" if token else "PORT"):
        serve(exported, address=address, token=token)
