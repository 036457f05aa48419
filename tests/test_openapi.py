"""The OpenAPI document: it is valid, its fields are those that the server reads, and real replies fit it."""

import json
import re

import jsonschema
import openapi_spec_validator
import pytest
from clips import CLIP, IMAGE, IMAGES, JOBS, SYNC
from forms import form
from harness import CHAT, SPEECH, events, user, wait_for
from test_access import gateway

LISTEN = "/v1/audio/transcriptions"
CALL = {"id": "1", "function": {"name": "f"}}
CONVERSATION = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Dry", "tool_call_id": "1"},
]


@pytest.fixture(scope="module")
def document(voice):
    return voice.json("/openapi.json")


def resolved(document, shape):
    """With its references followed, and with no room for a field that it does not name."""
    if isinstance(shape, list):
        return [resolved(document, item) for item in shape]
    if not isinstance(shape, dict):
        return shape
    if "$ref" in shape:
        return resolved(document, document["components"]["schemas"][shape["$ref"].split("/")[-1]])
    closed = {"additionalProperties": False} if "properties" in shape else {}
    return closed | {key: resolved(document, value) for key, value in shape.items()}


def request_shape(document, path):
    (operation,) = (operation for operation in document["paths"][path].values() if "requestBody" in operation)
    return resolved(document, next(iter(operation["requestBody"]["content"].values()))["schema"])


def test_the_document_is_valid_and_the_same_for_every_deployment(document):
    openapi_spec_validator.validate(document, cls=openapi_spec_validator.OpenAPIV31SpecValidator)
    with gateway("--api-key", "a-key-of-some-length") as locked:
        assert locked.json("/openapi.json") == document
        for template, operations in document["paths"].items():
            for method, operation in operations.items():
                with locked.open(re.sub("{.*}", "x", template), method=method.upper()) as response:
                    assert (response.status == 401) == bool(operation["security"]), template


def variants(shape, body, at=""):
    """For each field that may stand in an object of this body: its name, its shape, and a way to give it a value."""
    if isinstance(body, list):
        lists = [form for form in shape.get("anyOf", [shape]) if "items" in form]
        for index, item in enumerate(body if lists else []):
            for name, own, put in variants(lists[0]["items"], item, f"{at}[{index}]"):
                yield name, own, lambda value, i=index, put=put: [*body[:i], put(value), *body[i + 1 :]]
    elif isinstance(body, dict):
        shape = next(
            form for form in shape.get("anyOf", [shape]) if jsonschema.Draft202012Validator(form).is_valid(body)
        )
        for key, own in (shape.get("properties") or dict.fromkeys(body, shape["additionalProperties"])).items():
            yield f"{at}.{key}", own, lambda value, key=key: body | {key: value}
            for name, inner, put in variants(own, body.get(key), f"{at}.{key}"):
                yield name, inner, lambda value, key=key, put=put: body | {key: put(value)}


def probes(shape):
    """Values, each with whether the shape allows it."""
    if shape.keys() == {"description"}:
        return [("", True)]
    found = [([[7]], False), *((value, True) for value in shape.get("enum", []))]
    for bound, step in [("minimum", -1), ("maximum", 1)]:
        if bound in shape:
            found += [(shape[bound], True), (shape[bound] + step * (1 if shape["type"] == "integer" else 0.005), False)]
    return found


def test_every_documented_field_is_read_and_has_its_documented_values(document, voice, omni):
    media = [{"type": f"{kind}_url", f"{kind}_url": {"url": "data:,"}} for kind in ("audio", "image", "video")]
    parts = [*media, {"type": "input_audio", "input_audio": {"data": ""}}, {"type": "text", "text": "Hi"}]
    stages = {"stages": {"talker": {}}, "sampling_params_list": [{}]}
    chat = {"messages": [*CONVERSATION, *user([*parts, {"type": "refusal", "refusal": "No"}])["messages"]]}
    chat |= {"modalities": ["audio"], "audio": {}, "stream_options": {}, "mm_processor_kwargs": {}}
    chat |= {"tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "f"}}}
    sound, tried, wrong = voice.speak("Hi."), set(), []
    cases = [
        (voice, CHAT, chat | stages),
        (omni, CHAT, user("Hi", modalities=["video"], video={})),
        (voice, SPEECH, {"input": "Hi"} | stages),
        (voice, LISTEN, {"file": "", "response_format": "verbose_json"}),
        (voice, "/v1/stages/{stage}", {"replicas": 1}),
        (omni, IMAGES, IMAGE | {"output_format": "jpeg"}),
        *((omni, path, CLIP) for path in (JOBS, SYNC)),
    ]
    for server, path, body in cases:

        def refusal(body, server=server, path=path):
            sent = form(body | {"file": sound}) if path == LISTEN else (body,)
            with server.open(path.format(stage="talker"), *sent, method="PUT" if "{" in path else "POST") as response:
                assert 400 <= response.status < 500, body
                return json.load(response)["error"]

        for name, shape, put in variants(request_shape(document, path), body):
            name = name.removeprefix(".")
            if (path, name) in tried or name == "file":
                continue
            tried.add((path, name))
            for value, allowed in probes(shape):
                # In a form, anything is text.
                allowed |= path == LISTEN and shape.get("type") == "string"
                # No model runs: a field that sorts last is refused once all the others have been read.
                error = refusal(put(value) | ({"~": 1} if allowed else {}))
                is_unread = "not a supported field" in error["message"] and error["param"] != "~"
                if allowed:
                    is_wrong = re.search("between|except as", error["message"]) and error["param"] == name
                else:
                    # A stage does not know that a clip's fields came inside `video`.
                    is_wrong = not error["param"].startswith((name, name.removeprefix("video.")))
                # These decide which other fields there may be.
                if (is_unread or is_wrong) and not name.endswith(("role", "].tool_call_id")):
                    wrong.append((path, name, value, error["message"]))
    assert len(tried) > 300 and not wrong, "\n".join(map(str, wrong))


def test_a_field_that_a_handler_would_read_is_refused_unless_it_is_documented(document, omni):
    assert "talker_seed" not in request_shape(document, SYNC)["properties"]
    error = omni.error(SYNC, CLIP | {"talker_seed": 1})
    assert error["param"] == "talker_seed" and "no effect" in error["message"]


def test_a_reply_of_every_operation_and_content_type_fits_the_document(document, voice, omni):
    seen = set()

    def call(server, template, body=None, headers=None, method=None, status=200, query="", **names):
        method = method or ("post" if body else "get")
        with server.open(template.format(**names) + query, body, headers, method.upper()) as response:
            content, kind = response.read(), response.headers.get_content_type()
        assert response.status == status, content
        responses = document["paths"][template][method]["responses"]
        described = resolved(document, responses.get(str(status), responses["default"])["content"][kind])
        seen.add((template, method, kind))
        if kind == "text/event-stream":
            jsonschema.validate(events(content), {"items": described["x-itemSchema"], "minItems": 2})
        elif kind == "application/json":
            jsonschema.validate(content := json.loads(content), described["schema"])
        return content

    short = user("Hi", max_tokens=3, stream_options={"include_usage": True})
    filmed = {"modalities": ["video"], "video": {"size": "64x32", "num_frames": 6, "num_inference_steps": 1}}
    for stream in (False, True):
        call(voice, CHAT, short | {"stream": stream, "modalities": ["audio"]})
        call(omni, CHAT, short | {"stream": stream} | filmed)
    for name in ("mp3", "opus", "aac", "flac", "pcm", "wav"):
        sound = call(voice, SPEECH, {"input": "Good morning.", "response_format": name})
    call(voice, SPEECH, {"input": "Hi", "stream_format": "sse"})
    for fields in [{"stream": True}, *({"response_format": name} for name in ("verbose_json", "text", "vtt"))]:
        call(voice, LISTEN, *form({"file": sound} | fields))
    call(voice, "/v1/audio/translations", *form({"file": sound}))
    call(omni, IMAGES, IMAGE)
    for name in ("png", "jpeg", "webp"):
        call(omni, IMAGES, IMAGE | {"output_format": name, "response_format": "file"})
    call(omni, SYNC, CLIP), call(omni, SYNC, *form(CLIP | {"response_format": "npy"}))
    job = call(omni, JOBS, CLIP)["id"]
    wait_for(lambda: call(omni, JOBS + "/{id}", id=job)["status"] == "completed")
    call(omni, JOBS + "/{id}/content", id=job, query="?variant=video")
    assert (
        call(omni, JOBS, query="?limit=100&order=asc")["data"] and not call(omni, JOBS, query=f"?after={job}")["data"]
    )
    call(omni, JOBS + "/{id}", id=job, method="delete"), call(omni, JOBS + "/{id}", id=job, status=404)
    call(voice, "/v1/models/{model}", model="openai/whisper-base")
    call(voice, "/v1/stages/{stage}", {"replicas": 1}, method="put", stage="talker")
    call(voice, "/v1/traces/{id}", id=call(voice, "/v1/traces")["data"][0]["id"])
    for path in ("/v1/models", "/v1/audio/voices", "/v1/stages", "/health", "/ready", "/metrics", "/openapi.json", "/"):
        call(voice, path)
    for name in ("main.js", "base.css", "icon.svg"):
        call(voice, "/console/{file}", file=name)
    for path in ("/v1/realtime", SPEECH + "/stream"):
        call(voice, path, status=400)

    assert seen >= {
        (template, method, kind)
        for template, operations in document["paths"].items()
        for method, operation in operations.items()
        for kind in operation["responses"].get("200", operation["responses"]["default"])["content"]
        if template != "/v1/audio/translations"
    }
