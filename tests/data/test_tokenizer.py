import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.samples import added, gpt_style, llama_style, write_tokenizer
from zoo.data import encoding
from zoo.data.tokenizer import load_tokenizer
from zoo.errors import ZooError

TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CHAT = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "two"},
    {"role": "user", "content": "two"},
    {"role": "assistant", "content": "é"},
]
quick = settings(max_examples=30, deadline=None, derandomize=True)
texts = st.lists(st.sampled_from(["the", " ", "  ", "an", "e.", "\n", "é", "日本", "😀", "</s>", "\ufffd"])).map(
    "".join
)


@pytest.fixture(scope="module", params=["bytes", gpt_style, llama_style])
def tokenizer(request, tmp_path_factory):
    spec = request.param
    return load_tokenizer(spec if spec == "bytes" else write_tokenizer(tmp_path_factory.mktemp("tokenizer"), spec()))


def chat_tokenizer(folder, template):
    definition = gpt_style() | {"added_tokens": [added("<s>", 264), added("</s>", 265)]}
    return load_tokenizer(write_tokenizer(folder, definition, chat_template=template))


@quick
@given(st.text())
def test_byte_b_is_id_b(byte_tokenizer, text):
    text += "<|endoftext|>"
    assert byte_tokenizer.encode(text) == list(text.encode())
    assert byte_tokenizer.decode(list(text.encode())) == text
    assert (byte_tokenizer.eos_id, byte_tokenizer.vocab_size) == (256, 257)


def test_encode_adds_the_tokenizers_own_bos(tmp_path):
    definition = llama_style()
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, definition))
    assert tokenizer.encode("the") == [1, definition["model"]["vocab"]["▁the"]]
    assert tokenizer.opening_ids == [1]


def test_stored_truncation_and_padding_do_not_apply(tmp_path):
    stored = {
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"},
    }
    assert load_tokenizer(write_tokenizer(tmp_path, gpt_style() | stored)).encode("wxyz") == list(b"wxyz")


def test_the_end_token_is_the_named_one_then_the_models_then_a_usual_one(tmp_path):
    folder = write_tokenizer(tmp_path, llama_style())
    assert load_tokenizer(folder).eos_id == 2
    (tmp_path / "config.json").write_text('{"eos_token_id": [0, 2]}')
    assert load_tokenizer(folder).eos_id == 0
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<s>"}}')
    assert load_tokenizer(f"{folder}/tokenizer.json").eos_id == 1


def test_a_tokenizer_without_an_end_token_gets_the_next_id(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, gpt_style()))
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (264, 265)


def test_a_saved_tokenizer_opens_as_the_same_one(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    again = load_tokenizer(str(tmp_path))
    assert (again.fingerprint, again.eos_id) == (tokenizer.fingerprint, tokenizer.eos_id)
    assert again.encode("the é <|endoftext|>") == tokenizer.encode("the é <|endoftext|>")


def test_the_template_is_saved_and_is_part_of_the_fingerprint(tmp_path):
    plain, tokenizer = chat_tokenizer(tmp_path, None), chat_tokenizer(tmp_path, TURNS)
    tokenizer.save(tmp_path / "out")
    assert load_tokenizer(str(tmp_path / "out")).chat_template == TURNS
    assert plain.fingerprint != tokenizer.fingerprint


@quick
@given(texts, texts)
def test_streaming_gives_what_decoding_all_at_once_adds(tokenizer, prompt, rest):
    prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode_batch([rest])[0].tolist()
    step = tokenizer.stream(prompt_ids)
    streamed = "".join(map(step, [*ids, None]))
    assert tokenizer.decode(prompt_ids) + streamed == tokenizer.decode(prompt_ids + ids)


def test_streaming_holds_back_only_an_unfinished_character(byte_tokenizer):
    assert list(map(byte_tokenizer.stream(), [*"a日".encode(), 999, 0xFF, 98])) == [
        "a",
        "",
        "",
        "日",
        "",
        "",
        "\ufffdb",
    ]


@quick
@given(texts.filter(bool), st.integers(7, 200))
def test_a_text_tokenised_in_pieces_has_the_ids_of_the_whole(tokenizer, unit, block):
    text = (unit + " an") * (900 // (len(unit) + 3) + 1)
    blocks = (text[start : start + block] for start in range(0, len(text), block))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "PIECE", 128)
        [result] = encoding.encode(iter([blocks]), tokenizer, encoding.Frame(tokenizer.opening_ids, []))
    first, *rest = result.tokens.tolist()
    assert [first - encoding.flags(result.tokens.dtype)[0], *rest] == tokenizer.encode(text)
    assert result.text_bytes == len(text.encode())


def test_a_chat_is_laid_out_by_the_models_template(tmp_path):
    tokenizer = chat_tokenizer(tmp_path, [{"name": "default", "template": TURNS}])
    assert tokenizer.encode_chat(CHAT[:1]) == tokenizer.encode("<s>user\none</s><s>assistant\n")
    assert tokenizer.encode_chat(CHAT[:1], add_generation_prompt=False) == tokenizer.encode("<s>user\none</s>")


def test_templates_have_the_extras_of_transformers(tmp_path):
    template = (
        "{% for m in messages %}\n  {% generation %}\n{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ strftime_now('%%') }}"
    )
    tokenizer = chat_tokenizer(tmp_path, template)
    message = {"role": "user", "content": "<é>"}
    assert tokenizer.decode(tokenizer.encode_chat([message] * 2)) == json.dumps(message, ensure_ascii=False) + "%"


def test_the_default_template_ends_each_reply_with_the_end_token(byte_tokenizer):
    expected = [*b"user:\none\nassistant:\ntwo", 256, *b"\nuser:\ntwo\nassistant:\n"]
    assert byte_tokenizer.encode_chat(CHAT[:3]) == expected


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        (TURNS, "two</s>é</s>"),
        (
            TURNS.replace("{{ m.content }}", "{{ '?' if loop.last and m.role != 'user' }}{{ m.content }}"),
            "two</s>?é</s>",
        ),
    ],
)
def test_only_replies_are_marked_even_if_the_template_rewrites_earlier_ones(tmp_path, template, replies):
    tokenizer = chat_tokenizer(tmp_path, template)
    ids, written = tokenizer.encode_replies(CHAT)
    assert ids.tolist() == tokenizer.encode_chat(CHAT, add_generation_prompt=False)
    assert tokenizer.decode(ids[written]) == replies


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('no system role') }}", "no system role"), ("{{ messages.pop() }}", "unsafe"), ("{% if", "")],
)
def test_a_failing_template_is_one_line(tmp_path, template, cause):
    with pytest.raises(ZooError, match=rf"^the chat template failed .*{cause}.*$"):
        chat_tokenizer(tmp_path, template).encode_chat(CHAT)


@pytest.mark.parametrize("content", [None, "", "[]", '{"model": {"vocab": {"a": 0}, "type": "Nothing"}}'])
def test_a_missing_or_broken_tokenizer_is_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(ZooError, match=r"^.*tokenizer\.json.*$"):
        load_tokenizer(str(tmp_path))


def test_a_template_with_carriage_returns_is_the_same_after_saving(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, gpt_style(), chat_template="{{ messages }}\r\n"))
    tokenizer.save(tmp_path / "b")
    assert load_tokenizer(str(tmp_path / "b")).fingerprint == tokenizer.fingerprint


def test_text_that_the_tokenizer_cannot_encode_is_one_line(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "[UNK]"}
    with pytest.raises(ZooError, match="tokenizer"):
        load_tokenizer(write_tokenizer(tmp_path, gpt_style() | {"model": model})).encode_batch(["b"])
