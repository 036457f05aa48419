"""The API key, and pages of other origins."""

import os

import openai
import pytest
from harness import SPEECH, SPEECH_ONLY, Server, run

SECRET = {"OMNISTAGE_SECRET": "a secret for the tests"}
APP = "https://app.example"


def gateway(*arguments, **variables):
    return Server("--listen", "127.0.0.1:0", *SPEECH_ONLY, *arguments, command="gateway", env=SECRET | variables)


def status(server, path="/v1/models", method=None, **headers):
    with server.open(
        path, headers={name.replace("_", "-"): value for name, value in headers.items()}, method=method
    ) as reply:
        return reply.status


def test_a_key_guards_all_but_the_probes(tmp_path):
    (tmp_path / "key").write_bytes("\ufeffsesame\r\n".encode())
    with gateway("--api-key-file", tmp_path / "key") as server:
        for path in ["/v1/models", "/metrics", "/v1/stages", "/v1/traces", "/v1/realtime", "/console/../metrics/"]:
            assert status(server, path) in (401, 404) and status(server, path, authorization="Bearer sesam") in (
                401,
                404,
            )
        assert server.error(SPEECH, {"input": "Hi"}, 401)["code"] == "invalid_api_key"
        assert (status(server, "/health"), status(server, "/ready")) == (200, 503)
        assert status(server, sec_websocket_protocol="realtime, openai-insecure-api-key.sesame") == 200
        assert openai.OpenAI(base_url=server.url + "/v1", api_key="sesame").models.list().data
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=server.url + "/v1", api_key="other").models.list()
        assert "API key" in run("status", "--url", server.url).stderr
        assert "STAGE" in run("status", "--url", server.url, env=os.environ | {"OMNISTAGE_API_KEY": "sesame"}).stdout
        assert "sesame" not in server.log()


def test_listening_beyond_loopback_takes_a_key_or_a_flag():
    refusal = run("serve", "--host", "0.0.0.0", "--port", 0, env=os.environ | {"OMNISTAGE_API_KEY": ""})
    assert refusal.returncode == 1 and "--no-api-key" in refusal.stderr
    assert "API key must be" in run("serve", "--port", 0, "--api-key", "").stderr
    assert "takes an origin" in run("serve", "--port", 0, "--allow-origin", "app.example/page").stderr


def test_only_its_own_pages_and_the_allowed_ones_may_call():
    with gateway("--allow-origin", "HTTPS://App.example/") as server:
        assert status(server) == status(server, origin=server.url) == status(server, origin=APP) == 200
        for origin in ["https://other.example", "null", "http://127.0.0.1:1", APP + ".other.example"]:
            assert status(server, origin=origin) == 403
        assert status(server, sec_fetch_site="cross-site", sec_fetch_dest="script") == 403
        assert status(server, sec_fetch_site="cross-site", sec_fetch_dest="document") == 200
        # A name that was made to resolve here.
        assert status(server, host="other.example", origin="http://other.example") == 403
        assert status(server, host="other.example") == 403
        assert status(server, host="app.example") == status(server, host="localhost:8000") == 200

        def preflight(origin):
            headers = {"origin": origin, "access-control-request-method": "POST"}
            return server.open(SPEECH, headers=headers, method="OPTIONS").headers["access-control-allow-origin"]

        assert (preflight(APP), preflight("https://other.example")) == (APP, None)
