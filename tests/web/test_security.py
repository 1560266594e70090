import asyncio
import base64
import os
import socket
import ssl

import bcrypt
import pytest
import yaml

from exporter.demo import tree
from exporter.web import passwords
from tests.support.running import eventually, get, refusal, run
from tests.support.trees import amd_card

PASSWORD = "correct horse"
HASH = bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode().replace("$2b$", "$2y$")
USERS = {"basic_auth_users": {"prom": HASH}}
TLS = {"cert_file": "server.crt", "key_file": "server.key"}


def basic(user, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


@pytest.fixture
def web_file(tmp_path):
    def write(**config):
        tree.write(tmp_path, {"web.yaml": yaml.safe_dump(config)})
        return tmp_path / "web.yaml"

    return write


def test_a_real_prometheus_scrapes_with_a_client_certificate_and_a_password(
    daemon, prometheus, web_file, certificate, tmp_path
):
    allowed, other = certificate("prom", "DNS:prom.test"), certificate("other", "DNS:other.test")
    mutual = {
        "client_auth_type": "RequireAndVerifyClientCert",
        "client_ca_file": "ca.crt",
        "client_allowed_sans": ["prom.test"],
    }
    exporter = daemon("--web.config.file", web_file(tls_server_config=TLS | mutual, **USERS))
    url, login = f"{exporter.url}/-/healthy", basic("prom", PASSWORD)
    anonymous = ssl.create_default_context(cafile=tmp_path / "ca.crt")
    stranger = certificate("stranger", "DNS:prom.test", signed=False)
    assert [get(url, login, context)[0] for context in (allowed, other, anonymous, stranger)] == [
        200,
        401,
        None,
        None,
    ]
    assert get(url, {}, allowed)[0] == 401
    assert get(url.replace("https", "http"), login)[0] is None
    web_file(tls_server_config=TLS, **USERS)
    eventually(lambda: get(url, login, anonymous)[0] is None and "needs a restart" in exporter.log())
    tls = {"ca_file": "ca.crt", "cert_file": "prom.crt", "key_file": "prom.key"}
    server = prometheus(
        exporter,
        job={"scheme": "https", "tls_config": tls, "basic_auth": {"username": "prom", "password": PASSWORD}},
    )
    assert server.value("accel_exporter_build_info") == 1


def test_a_renewed_certificate_is_picked_up_and_a_broken_one_is_not(daemon, web_file, certificate, tmp_path):
    exporter = daemon("--web.config.file", web_file(tls_server_config=TLS | {"min_version": "TLS13"}))

    def served():
        return ssl.get_server_certificate(("127.0.0.1", exporter.port))

    first = served()
    (tmp_path / "server.crt").write_text("half-written")
    eventually(lambda: served() == first and "not reloaded" in exporter.log())
    old_client = certificate("server")
    assert eventually(lambda: served() == (tmp_path / "server.crt").read_text() != first)
    old_client.maximum_version = ssl.TLSVersion.TLSv1_2
    assert get(exporter.url, context=old_client)[0] is None


def test_passwords_guard_every_route_and_reach_no_log_or_page(daemon, web_file):
    headers = {"http_server_config": {"headers": {"X-Frame-Options": "deny"}}}
    exporter = daemon("--web.config.file", web_file(**USERS, **headers), "--log.level", "debug")
    good = basic("prom", PASSWORD)
    wrong = [
        {},
        basic("prom", "guess"),
        basic("nobody", PASSWORD),
        basic("prom", "x" * 500),
        basic("prom", "a\0b"),
        {"Authorization": "Basic \xe9"},
    ]
    for path in ("/", "/metrics", "/devices", "/api/v1/snapshot", "/api/v1/snapshot", "/-/healthy"):
        assert [get(exporter.url + path, attempt)[0] for attempt in wrong] == [401] * len(wrong)
        _, sent, body = eventually(lambda: (answer := get(exporter.url + path, good))[0] == 200 and answer)  # noqa: B023
        assert sent["X-Frame-Options"] == "deny"
        assert HASH.encode() not in body
    with socket.create_connection(("127.0.0.1", exporter.port)) as malformed:
        malformed.sendall(f"GET / HTTP/1.1\r\nAuthorization : {good['Authorization']}\x01\r\n\r\n".encode())
        assert b" 400 " in malformed.recv(100)
    web_file()
    eventually(lambda: get(exporter.url)[0] == 401 and "needs a restart" in exporter.log())
    web_file(basic_auth_users={"other": HASH})
    eventually(lambda: get(exporter.url, good)[0] == 401)
    assert not any(secret in exporter.log() for secret in (PASSWORD, HASH, good["Authorization"][6:]))


def test_a_good_password_is_hashed_once_and_a_flood_does_not_hold_it_up(monkeypatch):
    hashed, real = [], bcrypt.checkpw
    monkeypatch.setattr(
        passwords.bcrypt, "checkpw", lambda password, known: hashed.append(password) or real(password, known)
    )

    async def scenario():
        guard = passwords.Passwords({"prom": HASH})
        flood = [
            asyncio.create_task(guard.admit(basic("prom", n)["Authorization"], "flooder")) for n in range(60)
        ]
        await asyncio.sleep(0)
        assert await guard.admit(basic("prom", PASSWORD)["Authorization"], "prometheus")
        for _ in range(100):
            assert await guard.admit(basic("prom", PASSWORD)["Authorization"], "flooder")
        assert sum(task.done() for task in flood) < 5
        assert not any(await asyncio.gather(*flood))

    asyncio.run(scenario())
    assert hashed.count(PASSWORD.encode()) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tls_server_config": TLS | {"cipher_suites": ["X"]}}, "cipher_suites: not implemented"),
        ({"tls_server_config": TLS | {"curve_preferences": ["X"]}}, "curve_preferences: not implemented"),
        ({"tls_server_config": {"key": "hunter2"}}, "key: not implemented"),
        ({"tls_server_config": TLS | {"client_auth_type": "RequireAnyClientCert"}}, "is not possible"),
        ({"tls_server_config": TLS | {"min_version": "TLS10"}}, "is not possible"),
        ({"tls_server_config": TLS | {"client_ca_file": "ca.crt"}}, "has no effect until client_auth_type"),
        ({"tls_server_config": TLS}, "server.crt: No such file"),
        ({"rate_limit": {"interval": "1s"}}, "rate_limit: not implemented"),
        ({"basic_auth_user": {}}, 'did you mean "basic_auth_users"'),
        ({"basic_auth_users": {"prom": "hunter2"}}, "prom: not a bcrypt hash"),
    ],
)
def test_a_setting_that_would_not_protect_is_refused_without_quoting_a_secret(web_file, config, message):
    line = refusal("--web.listen-address", "127.0.0.1:0", "--web.config.file", web_file(**config))
    assert message in line
    assert "hunter2" not in line


def test_an_allowed_address_matches_however_it_is_spelled(daemon, web_file, certificate):
    mutual = {"client_auth_type": "RequireAndVerifyClientCert", "client_ca_file": "ca.crt"}
    exporter = daemon(
        "--web.config.file", web_file(tls_server_config=TLS | mutual | {"client_allowed_sans": ["::1"]})
    )
    clients = certificate("six", "IP:::1"), certificate("other", "IP:::2")
    assert [get(f"{exporter.url}/-/healthy", context=client)[0] for client in clients] == [200, 401]


def test_the_health_command_asks_over_tls_with_a_password(root, daemon, web_file, certificate, tmp_path):
    amd_card(root)
    exporter = daemon("--web.config.file", web_file(tls_server_config=TLS, **USERS))
    trusting = os.environ | {"SSL_CERT_FILE": str(tmp_path / "ca.crt")}

    def ask(start, env=trusting):
        done = run("health", env=env | {"ACCEL_EXPORTER_HEALTH_URL": f"{start}127.0.0.1:{exporter.port}"})
        assert "horse" not in done.stdout + done.stderr
        return done.returncode, done.stdout

    eventually(lambda: ask("https://prom:correct%20horse@")[0] == 0)
    assert ask("https://prom:wrong horse@") == (
        2,
        "unknown: the server said 401 Unauthorized; for TLS or a password, see --url\n",
    )
    assert ask("http://")[0] == 2
    status, text = ask("https://prom:correct%20horse@", os.environ)
    assert (status, "certificate verify failed" in text) == (2, True)
