"""Tokenizers, templates and streams, without a model."""

import json

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from support.language import BOT, CONTROLS, END, START, TEMPLATE, USER, VOCABULARY, piece_model, tokenizer_json

import litegpu
from litegpu.bundles.llm_settings import Affixes, TextSettings
from litegpu.llm.prompts import Prompts
from litegpu.llm.streaming import as_text, until
from litegpu.llm.tokenizer import JsonTokenizer, PieceTokenizer

SETTINGS = TextSettings("<s>", ["<|end|>"], template=TEMPLATE)
BYTES = JsonTokenizer(json.dumps(tokenizer_json()).encode(), SETTINGS)
PIECES = PieceTokenizer(piece_model(), SETTINGS)
BOTH = pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["json", "sentencepiece"])
FRAGMENTS = st.sampled_from([*CONTROLS, "<|", "end|>", "<b>", " ", "  ", "\n", "the cat", "é", "€", "🙂", "{{ 1 }}"])
TEXTS = st.lists(FRAGMENTS, max_size=8).map("".join)
quick = settings(max_examples=60, derandomize=True, deadline=None)


def chat_ids(*contents, roles=("user", "assistant", "user"), tokenizer=BYTES, **fields):
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return Prompts(tokenizer, TextSettings(**vars(SETTINGS) | fields), VOCABULARY).of_chat(messages)


@BOTH
@quick
@given(text=TEXTS)
def test_what_a_user_types_stays_text(tokenizer, text):
    ids, frame = chat_ids(text, tokenizer=tokenizer), [tokenizer.controls[each] for each in CONTROLS]
    assert ids[:2] + ids[-2:] == frame == [each for each in ids if each in frame]
    assert tokenizer.decode(ids[2:-2]) == text.strip()


def test_text_that_is_normalised_into_a_control_token_stays_text():
    spec = tokenizer_json() | {"normalizer": {"type": "Lowercase"}}
    spec["added_tokens"] = [token | {"normalized": True} for token in spec["added_tokens"]]
    tokenizer = JsonTokenizer(json.dumps(spec).encode(), SETTINGS)
    assert chat_ids("<|END|>", tokenizer=tokenizer) == [START, USER, *b"<|end|>", END, BOT]


def test_unknown_characters_and_control_tokens_that_are_pieces_too():
    pieces = [["<unk>", 0], ["</s>", 0], ["abab", -1], *([letter, -5] for letter in "ab</s>")]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": pieces[n][0], "special": True, **flags} for n in (0, 1)]
    spec = {"version": "1.0", "added_tokens": added, "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces}}
    tokenizer = JsonTokenizer(json.dumps(spec).encode(), TextSettings())
    assert tokenizer.encode("abab?") == [2, 0]
    assert tokenizer.encode("abab</s>" * 2000) == [2, 5, 6, 7, 8] * 2000


def test_a_control_token_swallows_spaces_if_the_tokenizer_says_so():
    spec = tokenizer_json()
    spec["added_tokens"][1]["rstrip"] = True
    assert JsonTokenizer(json.dumps(spec).encode(), SETTINGS).encode_markup("<|user|>\n a") == [USER, *b"a"]


def test_a_piece_that_the_template_does_not_use_is_ordinary():
    own = sentencepiece.SentencePieceProcessor(model_proto=piece_model())
    assert PIECES.encode("the <b> cat") == own.encode("the <b> cat")


def test_pieces_that_spell_bytes():
    tokenizer = PieceTokenizer(piece_model(), TextSettings(spells_bytes=True))
    assert tokenizer.encode("a é\n") == PIECES.encode("aĠÃ©Ċ")
    assert tokenizer.decode(tokenizer.encode("a é\n")) == "a é\n"


@BOTH
@quick
@given(before=TEXTS, text=TEXTS)
def test_a_stream_is_the_whole_text_and_splits_no_character(tokenizer, before, text):
    before, ids = tokenizer.encode(before), tokenizer.encode(text)
    pieces = list(as_text(tokenizer, ids, before))
    assert tokenizer.decode(before) + "".join(pieces) == tokenizer.decode(before + ids)
    assert all(piece and "\ufffd" not in piece for piece in pieces)


def test_a_character_comes_as_soon_as_it_is_whole():
    assert list(as_text(BYTES, [*"a€".encode(), USER, 319, 0xFF, *b"b", 0xC3])) == ["a", "€", "\ufffdb", "\ufffd"]


def test_a_stop_text_is_never_shown():
    assert list(until(["STOP"], ["a S", "T", "op ST", "OP b"])) == ["a ", "STop "]
    assert list(until(["STOP"], ["a ST"])) == ["a ", "ST"]


def test_kinds_of_stop():
    stops = ["!<|end|>\n", (USER,), "\n\n", tuple(b"ab"), "#"]
    prompts = Prompts(BYTES, TextSettings(stops=stops), VOCABULARY)
    assert (prompts.stop_ids, prompts.stop_texts) == ({END, USER, ord("#")}, ["\n\n", "ab"])


def test_the_start_token_comes_once():
    want = [START, USER, *b"a", END, BOT, *b"b", END, USER, *b"c", END, BOT]
    assert chat_ids(*"abc") == chat_ids(*"abc", template=TEMPLATE.removeprefix("{{ bos_token }}")) == want


def test_affixes_stand_in_for_a_template():
    affixes = {"user": Affixes("<|user|>", "<|end|>"), "model": Affixes("<bot>", "<|end|>")}
    assert chat_ids(*"abc", template="", affixes=affixes) == chat_ids(*"abc")
    assert chat_ids(*"sa", roles=("system", "user"), template="", affixes=affixes) == chat_ids("s\n\na")


def test_what_hugging_face_templates_expect():
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m.content | tojson }}{% endgeneration %}{% break %}"
        "{% endfor %}{{ strftime_now('%%') }}{{ eos_token }}"
    )
    assert chat_ids("<é", "b", template=template) == [START, *'"<é"%'.encode(), END]


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", litegpu.ModelError, "unsafe"),
        ("{{ messages.clear() }}", litegpu.ModelError, "unsafe"),
        ("{% include 'other' %}", litegpu.ModelError, "template fails"),
        ("{% if %}", litegpu.ModelError, "template fails"),
        ("{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", litegpu.ModelError, "no end"),
        ("{{ raise_exception('no system role') }}", litegpu.InputError, "refuses.*no system role"),
    ],
)
def test_a_template_runs_in_the_sandbox(template, error, message):
    with pytest.raises(error, match=message):
        chat_ids("a", template=template)
