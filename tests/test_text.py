"""The thinker, against transformers in f32."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from harness import CHAT, ROOT, Server, events, run, user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_ONLY = ["--config", ROOT / "configs/chat.toml"]
CONVERSATIONS = [
    user("What is the capital of Japan?")["messages"],
    user("Write a haiku about rain, then translate it into 日本語 🌧️")["messages"],
    user("  def fibonacci(n):\r\n\t")["messages"],
    user("Sum this up. " + " ".join(f"On day {day} the ferry carried {day * 37} people." for day in range(25)))[
        "messages"
    ],
    [
        {"role": "system", "content": "You are a pirate."},
        {"role": "user", "content": "Hello!"},
        {"role": "assistant", "content": "Ahoy."},
        {"role": "user", "content": "Where is your ship?"},
    ],
]


def reference(model, messages, **options):
    """The text, and the counts of prompt and reply tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    reply = model.generate(**prompt, max_new_tokens=32, do_sample=False, **options)[0, length:]
    return tokenizer.decode(reply, skip_special_tokens=True), length, len(reply)


def answer(server, messages, **fields):
    reply = server.json(CHAT, {"messages": messages, "max_tokens": 32} | fields)
    return (
        reply["choices"][0]["message"]["content"],
        reply["usage"]["prompt_tokens"],
        reply["usage"]["completion_tokens"],
    )


def check_alone_and_together(server, expected):
    assert [answer(server, messages) for messages in CONVERSATIONS] == expected
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(lambda messages: answer(server, messages), CONVERSATIONS * 2)) == expected * 2


@pytest.fixture(scope="module")
def smol():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def expected(smol):
    return [reference(smol, messages) for messages in CONVERSATIONS]


def test_greedy_text_equals_transformers_with_default_settings(voice, expected):
    check_alone_and_together(voice, expected)
    assert voice.metric("omnistage_prefix_cache_tokens_total") > 0


def test_small_prefill_chunks_and_preemption_change_nothing(expected):
    with Server(*TEXT_ONLY, "--set", "thinker.cache_tokens=480", "--set", "thinker.prefill_chunk=23") as server:
        check_alone_and_together(server, expected)
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda _: server.text("Count upwards.", max_tokens=130, ignore_eos=True), range(4))
        assert len(set(replies)) == 1 and server.metric("omnistage_preemptions_total") > 0


def test_repetition_penalty_equals_transformers(voice, smol):
    messages = CONVERSATIONS[1]
    assert answer(voice, messages, repetition_penalty=1.5) == reference(smol, messages, repetition_penalty=1.5)


def save_tiny(folder, model_type, dtype=torch.bfloat16, **settings):
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 49200, "num_hidden_layers": 2, "max_position_embeddings": 1024, "eos_token_id": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | settings)
    )
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size="3MB")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"dtype": torch.float32, "rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"dtype": torch.float16, "hidden_size": 64, "tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_each_architecture_equals_transformers_on_random_weights(tmp_path, model_type, settings):
    model = save_tiny(tmp_path, model_type, **settings)
    with Server(tmp_path, *TEXT_ONLY) as server:
        check_alone_and_together(server, [reference(model, messages) for messages in CONVERSATIONS])


def test_a_bad_checkpoint_is_a_prompt_exit_that_names_the_cause(tmp_path):
    good = tmp_path / "good"
    save_tiny(good, "qwen3")
    config, shard = json.loads((good / "config.json").read_text()), min(good.glob("*.safetensors"))

    def edited(**changes):
        return json.dumps(config | changes).encode()

    cases = [
        ("config.json", edited(hidden_size="wide"), "config.json: hidden_size"),
        ("config.json", edited(num_attention_heads=0), "`num_attention_heads` must be positive"),
        ("config.json", edited(model_type="mamba"), '"mamba"'),
        ("config.json", edited(intermediate_size=71), "`model.layers.0.mlp.gate_proj.weight` in"),
        ("config.json", edited(num_hidden_layers=3), "lacks the tensor `model.layers.2."),
        ("config.json", edited(num_hidden_layers=1), "has the tensor `model.layers.1."),
        ("tokenizer.json", b"{", "tokenizer.json"),
        ("chat_template.jinja", b"{% if %}", "chat_template.jinja"),
        (shard.name, shard.read_bytes()[:-9], f"{shard.name}: the file is damaged"),
        (shard.name, None, f"{shard.name} is missing"),
    ]
    for index, (name, content, cause) in enumerate(cases):
        folder = shutil.copytree(good, tmp_path / str(index))
        (folder / name).write_bytes(content) if content else (folder / name).unlink()
        result = run("run", "Hi", "--model", folder, *TEXT_ONLY)
        assert result.returncode == 1 and cause in result.stderr, result.stderr


def test_random_weights_need_only_the_config(tmp_path):
    transformers.Qwen3Config(hidden_size=32, intermediate_size=32, num_hidden_layers=1, vocab_size=99).save_pretrained(
        tmp_path
    )
    with Server(tmp_path, "--random-weights", *TEXT_ONLY) as server:
        assert server.chat("Hello", max_tokens=9)["usage"] == {
            "prompt_tokens": 5,
            "completion_tokens": 9,
            "total_tokens": 14,
        }
        assert server.error(CHAT, user("Hello", modalities=["audio"]))["param"] == "modalities"
        assert server.error(CHAT, user("Hello", audios=["data:,"]))["param"] == "messages[0].content[0].type"


def test_a_seed_gives_the_same_text_whatever_shares_its_batch(voice):
    def story(seed):
        return voice.text("Tell me a story.", temperature=1, top_k=50, top_p=0.95, seed=seed, max_tokens=16)

    alone = story(7)
    with ThreadPoolExecutor(4) as pool:
        same, *others = pool.map(story, [7, 8, None, None])
    assert same == alone and len({alone, *others}) == 4


def test_stop_strings_cut_the_reply_and_never_show(voice):
    prompt, fields = "Count from one to ten in words.", {"max_tokens": 40}
    whole = voice.text(prompt, **fields)
    stop = whole[len(whole) // 2 :][:7]
    chunks = events(voice.fetch(CHAT, user(prompt, stop=["zzz", stop], stream=True, **fields)))
    choices = [chunk["choices"][0] for chunk in chunks[:-1]]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == whole[: whole.index(stop)]
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["stop"]


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_makes_the_reply_repeat_less(voice, penalty):
    def distinct_words(value):
        return len(set(voice.text("Describe a cat.", max_tokens=40, ignore_eos=True, **{penalty: value}).split()))

    assert distinct_words(2) > distinct_words(-2)


def test_a_stop_token_ends_the_reply_before_it(voice):
    whole = voice.text("What is the capital of Japan?")
    stop = transformers.AutoTokenizer.from_pretrained(MODEL).encode(" is")
    assert voice.text("What is the capital of Japan?", stop_token_ids=stop) == whole[: whole.index(" is")]
