"""A tiny Llama checkpoint that calls tools, and writes the replies that a test chooses."""

import json
import string
from collections import Counter
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

WIDTH, PIECE = 64, 3
# It tells equal pieces of text apart in the vocabulary, and the decoder drops it.
PAD = "\u200b"
TAGGED = """\
{% if tools %}Tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}{% endif %}
{% for turn in messages %}{{ turn.role }} {{ turn.name }}{{ turn.tool_call_id }}: {{ turn.content }}
{% for call in turn.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{% endfor %}{% endfor %}assistant:"""
BARE = """\
{% if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}
{% for turn in messages %}{{ turn.role }}: {% if 'tool_calls' in turn %}{% set call = turn.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{% else %}{{ turn.content }}{% endif %}{% endfor %}assistant:"""


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_scripted(folder, replies, template=TAGGED):
    """The reply is that of the first cue that the last message holds, in any case; "" is in every message.

    A cue of one character gives instead what follows that character, where it ends the opening of a required call.
    A reply is a string, or a list of strings and of the special token "<tool_call>", which may be used once.
    """
    cues = {cue: f"<cue{index}>" for index, cue in enumerate(replies) if len(cue) != 1}
    ends, uses, follows = [f"<end{index}>" for index in range(len(replies))], Counter(), {}
    special = [*cues.values(), *ends]

    def tokens_of(text):
        if text == "<tool_call>":
            special.append(text)
            yield text
            return
        for at in range(0, len(text), PIECE):
            piece = text[at : at + PIECE]
            uses[piece] += 1
            yield piece + PAD * uses[piece]

    for (cue, reply), end in zip(replies.items(), ends, strict=True):
        tokens = [token for text in ([reply] if isinstance(reply, str) else reply) for token in tokens_of(text)]
        follows |= pairwise([cues.get(cue, cue), *tokens, end])
    ids = {token: id for id, token in enumerate(dict.fromkeys([*string.printable, *special, *follows.values()]))}

    # The layer adds nothing, so the head sees the last token's embedding, and each of its rows looks for one of those.
    embeddings = np.random.default_rng(0).normal(size=(len(ids), WIDTH)).astype("f4")
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    head = np.zeros_like(embeddings)
    head[[ids[token] for token in follows.values()]] = 20 * embeddings[[ids[token] for token in follows]]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    products = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    tensors = {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}
    tensors |= {f"model.{name}.weight": np.ones(WIDTH, "f4") for name in norms}
    tensors |= {f"model.layers.0.{name}_proj.weight": np.zeros((WIDTH, WIDTH), "f4") for name in products}
    save_file(tensors, folder / "model.safetensors")

    config = {"model_type": "llama", "vocab_size": len(ids), "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8192, "rms_norm_eps": 1e-6}
    flags = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    unpad = {"type": "Replace", "pattern": {"String": PAD}, "content": ""}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token} | flags for token in special],
        "model": {"type": "BPE", "vocab": ids, "merges": [], "unk_token": "?"},
        "decoder": {"type": "Sequence", "decoders": [unpad, {"type": "Fuse"}]},
    }
    template += "{% for cue, token in " + json.dumps(list(cues.items())) + " if cue in messages[-1].content | lower %}"
    files = {
        "config": config | {"eos_token_id": [ids[end] for end in ends]},
        "tokenizer": tokenizer,
        "tokenizer_config": {"chat_template": template + "{{ token }}{% break %}{% endfor %}"},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
