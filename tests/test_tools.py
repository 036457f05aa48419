"""Tool calls, through the stock OpenAI client, on checkpoints that write chosen replies."""

import json
import os
import signal

import openai
import pydantic
import pytest
import transformers
from harness import CHAT, ROOT, Server, events, reference_set, samples, user, wait_for
from scripted import BARE, TAGGED, save_scripted, tagged
from test_text import save_tiny

TEXT_ONLY = ["--config", ROOT / "configs/chat.toml"]
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "As in <Łódź> & 'Rome'"}}}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "description": "Is it wet?", "parameters": CITY}},
    {"type": "function", "function": {"parameters": {"multipleOf": 1e-5, "required": []}, "name": "time"}},
]
COUNT = list(range(1000, 2800))
REPLIES = {
    "both": f"Let me look.\n{tagged('rain', city='Oslo')}\n{tagged('time')}",
    "only": ["<tool_call>", tagged("rain", city="Rome").removeprefix("<tool_call>") + "\n"],
    "plain": "Let me look.",
    "broken": 'Let me look. <tool_call>{"name": rain}</tool_call>',
    "long": f"One moment.\n{tagged('time')}\n{tagged('rain', days=COUNT)}",
    "": "It is dry.",
    '"': 'rain", "arguments": {"city": "Lima"}}\n</tool_call>',
    ":": f" {{}}}}\n</tool_call>\n{tagged('rain')}",
}
SPOKEN = {"modalities": ["text", "audio"], "seed": 1}


class Rain(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("model"), REPLIES)


@pytest.fixture(scope="module")
def server(model):
    with Server(model) as server:
        yield server


@pytest.fixture
def completions(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0).chat.completions


def summary(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    return choice.message.content, calls, choice.finish_reason


@pytest.mark.parametrize(
    ("prompt", "options", "text", "calls"),
    [
        ("Both", {}, "Let me look.", [("rain", {"city": "Oslo"}), ("time", {})]),
        ("Both", {"parallel_tool_calls": False, "stop": "city"}, "Let me look.", [("rain", {"city": "Oslo"})]),
        ("Both", {"tool_choice": "none"}, "Let me look.", []),
        ("Only", {}, None, [("rain", {"city": "Rome"})]),
        ("Hello", {"tool_choice": "auto"}, "It is dry.", []),
        ("Hello", {"tool_choice": "required"}, None, [("rain", {"city": "Lima"})]),
        ("Hello", {"tool_choice": {"type": "function", "function": {"name": "time"}}}, None, [("time", {})]),
    ],
)
def test_calls_are_the_same_whole_and_streamed_and_can_be_sent_back(completions, prompt, options, text, calls):
    request = user(prompt, model="voice", tools=TOOLS)
    with completions.stream(**request, **options) as stream:
        choices = [completions.create(**request, **options).choices[0], stream.get_final_completion().choices[0]]
    for choice in choices:
        assert summary(choice) == (text, calls, "tool_calls" if calls else "stop")
        ids = {call.id for call in choice.message.tool_calls or []}
        results = [{"role": "tool", "tool_call_id": id, "content": "0 mm"} for id in ids] or user("Well?")["messages"]
        history = [*request["messages"], choice.message, *results]
        assert len(ids) == len(calls)
        assert summary(completions.create(**request | {"messages": history}).choices[0]) == ("It is dry.", [], "stop")


def test_the_clients_typed_tools_work(completions):
    reply = completions.parse(**user("Only", model="voice", tools=[openai.pydantic_function_tool(Rain, name="rain")]))
    assert reply.choices[0].message.tool_calls[0].function.parsed_arguments == Rain(city="Rome")


def test_a_call_is_never_spoken(server):
    both, plain, only = (server.chat(cue, tools=TOOLS, **SPOKEN)["choices"][0] for cue in ("Both", "Plain", "Only"))
    cut = server.chat("Both", tools=TOOLS, max_tokens=15, **SPOKEN)["choices"][0]
    for choice in (both, cut):
        assert choice["message"]["audio"]["data"] == plain["message"]["audio"]["data"]
        assert choice["message"]["audio"]["transcript"] == choice["message"]["content"] == "Let me look."
    assert len(samples(only["message"]["audio"]["data"])[0]) == 0 < len(samples(plain["message"]["audio"]["data"])[0])
    assert [choice["finish_reason"] for choice in (both, only, cut)] == ["tool_calls", "tool_calls", "length"]
    assert cut["message"]["discarded_tool_call"] == REPLIES["both"][13:45] and "tool_calls" not in cut["message"]
    server.wait_until_idle()


def test_a_limit_within_the_opening_of_a_required_call_cuts_it(server):
    reply = server.chat("Hello", tools=TOOLS, tool_choice="required", max_tokens=3)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 3)


def test_a_malformed_call_is_an_error_that_quotes_it(server):
    request = user("Broken", tools=TOOLS, **SPOKEN)
    for error in server.error(CHAT, request, 500), events(server.fetch(CHAT, request | {"stream": True}))[-1]["error"]:
        assert "malformed tool call" in error["message"] and ": rain}" in error["message"]
    assert server.text("Broken") == REPLIES["broken"]
    assert "malformed tool call" in server.log() and "rain" not in server.log()


CITY_OF = {"$defs": {"city": {"enum": ["Rome", "Lima"]}}, "properties": {"city": {"$ref": "#/$defs/city"}}}


@pytest.mark.parametrize(
    ("cue", "parameters", "problem"),
    [
        ("Only", CITY | {"required": ["city"], "additionalProperties": False}, None),
        ("Only", CITY | {"required": ["day"]}, 'lacks "day"'),
        ("Only", {"properties": {"city": {"type": ["integer", "null"]}}}, "`arguments.city` must be of type"),
        ("Only", {"additionalProperties": False}, "`arguments.city` is not declared"),
        ("Only", {"properties": {"city": {"anyOf": [{"type": "null"}, {"type": "string"}]}}}, None),
        ("Only", {"properties": {"city": {"anyOf": [{"type": "null"}, {"enum": ["rome"]}]}}}, "none of the forms"),
        ("Only", CITY_OF, None),
        ("Both", CITY_OF, "must be one of"),
        ("Long", {"properties": {"days": {"items": {"enum": [1000.0]}}}}, "`arguments.days[1]`"),
        ("Only", {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}, "none of the forms"),
    ],
)
def test_a_call_that_breaks_a_strict_functions_schema_is_malformed(server, cue, parameters, problem):
    function = {"name": "rain", "parameters": parameters}
    loose, strict = (user(cue, tools=[{"function": function | {"strict": s}}], max_tokens=5000) for s in (False, True))
    if problem:
        assert problem in server.error(CHAT, strict, 500)["message"]
    assert server.json(CHAT, loose if problem else strict)["choices"][0]["finish_reason"] == "tool_calls"


def test_calls_survive_the_loss_of_the_thinker(model):
    with Server(model, *TEXT_ONLY, "--replicas", "thinker=2") as server:
        wait_for(lambda: len(server.stages()) == 2)
        with server.open(CHAT, user("Long", tools=TOOLS, max_tokens=5000, stream=True)) as response:
            stream = b""
            while b"tool_calls" not in stream:
                stream += response.readline()
            os.kill(wait_for(lambda: [row["pid"] for row in server.stages() if row["running"]], 5)[0], signal.SIGKILL)
            choices = [chunk["choices"][0] for chunk in events(stream + response.read())[:-1]]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    assert [(call["index"], json.loads(call["function"]["arguments"])) for call in calls] == [
        (0, {}),
        (1, {"days": COUNT}),
    ]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == "One moment."
    assert choices[-1]["finish_reason"] == "tool_calls"


def test_llama_3s_bare_json_is_a_call_only_if_it_names_a_tool(tmp_path):
    replies = {"call": '{"name": "rain", "parameters": {"city": "Oslo"}}', "": '{"name": "Ada"}', ":": " {}}"}
    with Server(save_scripted(tmp_path, replies, BARE), *TEXT_ONLY) as server:
        named = {"tool_choice": {"type": "function", "function": {"name": "time"}}}
        for options, name, arguments in [({}, "rain", '{"city": "Oslo"}'), (named, "time", "{}")]:
            (call,) = server.chat("Call", tools=TOOLS, **options)["choices"][0]["message"]["tool_calls"]
            assert call["function"] == {"name": name, "arguments": arguments}
        assert server.text("Who?", tools=TOOLS) == replies[""]


def history(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "rain", "arguments": arguments}}
    return [
        {"role": "user", "content": "Is it wet?", "name": "ada"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": '{"mm": 0}'},
    ]


ARGUMENTS = {"city": 'Łódź <"&>', "at": [0.5, None]}


def test_the_prompt_equals_transformers_with_a_template_that_is_kept_for_tools(tmp_path):
    model, tokenizer = save_tiny(tmp_path, "qwen2"), transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": TAGGED}
    tokenizer.save_pretrained(tmp_path)
    with Server(tmp_path, *TEXT_ONLY) as server:
        for turns, tools in [(3, TOOLS), (1, TOOLS), (1, None)]:
            prompt = tokenizer.apply_chat_template(
                history(ARGUMENTS)[:turns], tools, add_generation_prompt=True, return_tensors="pt"
            )
            length = prompt["input_ids"].shape[1]
            expected = tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, length:])
            reply = server.json(
                CHAT, {"messages": history(json.dumps(ARGUMENTS))[:turns], "tools": tools, "max_tokens": 12}
            )
            assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == (expected, length)


def test_qwen3_omnis_own_template_takes_tools():
    folder = reference_set("qwen3_omni-b") / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    prompt = tokenizer.apply_chat_template(history(ARGUMENTS), TOOLS, add_generation_prompt=True)["input_ids"]
    request = {"messages": history(json.dumps(ARGUMENTS)), "tools": TOOLS, "tool_choice": "required", "max_tokens": 4}
    with Server(folder) as server:
        reply = server.json(CHAT, request | SPOKEN)
    message = reply["choices"][0]["message"]
    assert reply["usage"]["prompt_tokens"] == len(prompt) and message["discarded_tool_call"].startswith("<tool_call>")
    assert len(samples(message["audio"]["data"])[0]) == 0


def function(**fields):
    return {"type": "function", "function": fields}


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"tools": TOOLS}, "tools", "chat template has none"),
        ({"messages": history("{}")}, "messages", "chat template has none"),
        ({"messages": history("[1]")}, "messages[1].tool_calls[0].function.arguments", "JSON object"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages[0].tool_call_id", "required"),
        ({"tools": TOOLS * 2}, "tools[2].function.name", "unique"),
        ({"tools": [function(name='a"b')]}, "tools[0].function.name", "1 to 128"),
        ({"tools": [function(name="a", parameters=[])]}, "tools[0].function.parameters", "wrong"),
        ({"tools": [function(name=f"f{index}") for index in range(129)]}, "tools", "128"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type", "function"),
        ({"tool_choice": "required"}, "tool_choice", "no `tools`"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "required"),
        ({"tools": TOOLS, "tool_choice": function(name="snow")}, "tool_choice.function.name", "snow"),
    ],
)
def test_a_bad_request_names_its_field(voice, fields, param, problem):
    error = voice.error(CHAT, user("Hi") | fields)
    assert error["param"] == param and problem in error["message"]
