import json

import pytest
from support.language import ANSWER, BOT, END, PLAIN, START, TALKER, TEMPLATE, USER, Toy, piece_model, tokenizer_json

import litegpu
from litegpu.bundles.llm_settings import TextSettings
from litegpu.llm.tokenizer import PieceTokenizer

pytestmark = pytest.mark.cached_plans


def contents(chat):
    return [message["content"] for message in chat.messages]


def test_a_chat_streams_stops_and_reuses_its_cache(load):
    model = load(TALKER.litertlm())
    chat = model.chat(system="S")
    assert list(chat.send("a")) == list(ANSWER)
    first = [START, USER, *b"S", END, USER, *b"a", END, BOT, *ANSWER.encode(), END]
    assert "".join(chat.send("b")) == ANSWER
    assert (model.usage.cached_tokens, model.usage.prompt_tokens, model.usage.tokens) == (len(first), len(first) + 4, 7)
    assert contents(chat) == ["S", "a", ANSWER, "b", ANSWER]


def test_stop_ids_replace_the_bundles(load):
    model = load(TALKER.litertlm())
    assert "".join(model.chat().send("a", stop_ids=[ord("z")])) == ANSWER + "xy"
    assert list(model.generate_ids([BOT], 9, stop_ids=())) == [*ANSWER.encode(), END, *b"x"]
    assert list(model.generate_ids([BOT], 0)) == []


def test_generate_continues_plain_text(load):
    model = load(TALKER.litertlm(stop_tokens=[{"token_str": "€!"}]))
    assert "".join(model.generate("<|end|>n")) == "é"
    assert model.usage.prompt_tokens == 1 + len("<|end|>n")


def test_the_conversation_outlives_errors_and_early_ends(load):
    chat = load(TALKER.litertlm()).chat()
    assert next(chat.send("a")) == "n"
    for text, message in [("x" * 50, "too long"), (b"x", "must be a str"), ("\udcff", "not valid Unicode")]:
        with pytest.raises(litegpu.InputError, match=message):
            chat.send(text)
    assert contents(chat) == ["a", "n"]
    with pytest.raises(litegpu.InputError, match="cache is full"):
        list(chat.send("x" * 31))
    assert contents(chat) == ["a", "n", "x" * 31, "né"]


@pytest.mark.parametrize("form", ["task", "deflated task", "litertlm"])
def test_sentencepiece_bundles(load, form):
    pieces = PieceTokenizer(piece_model(), TextSettings(template=TEMPLATE))
    toy = Toy(script=(pieces.controls["<bot>"], *pieces.encode("the cat €"), pieces.controls["<|end|>"]))
    model = load(toy.litertlm(pieces=True) if form == "litertlm" else toy.task(8 * (form != "task")))
    chat = model.chat()
    assert ["".join(chat.send(text)) for text in ("a", "a")] == ["the cat €"] * 2
    turn = "<|user|>a<|end|><bot>"
    assert model.usage.prompt_tokens == len(pieces.encode_markup(f"<s>{turn}the cat €<|end|>{turn}"))
    assert "".join(model.generate("the")) == " cat €"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_bare_model_with_its_checkpoints_folder(load, tmp_path, encoding):
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer_json()), encoding)
    alone = load(TALKER.tflite, tokenizer=tmp_path / "tokenizer.json")
    assert "".join(alone.generate("n")) == ANSWER[1:]
    with pytest.raises(litegpu.UnsupportedError, match="no chat template"):
        alone.chat()

    (tmp_path / "chat_template.jinja").write_text(TEMPLATE + "\n", encoding, newline="\r\n")
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": {"content": "<s>"}, "eos_token": null}', encoding)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [ord("!")]}), encoding)
    model = load(TALKER.tflite, tokenizer=str(tmp_path))
    assert ("".join(model.chat().send("a")), model.usage.prompt_tokens) == (ANSWER[:-1], 5)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("tokenizer.json", b"{}", "tokenizer.json: the tokenizer is damaged"),
        ("tokenizer.model", b"text", "no SentencePiece model"),
        ("tokenizer.model", b"", "tokenizer is"),
        ("other.txt", b"", "holds neither"),
    ],
)
def test_a_bad_tokenizer(load, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(litegpu.ModelError, match=message):
        load(PLAIN.tflite, tokenizer=tmp_path)


@pytest.mark.parametrize(
    ("toy", "without", "message"),
    [
        (PLAIN, "PREFILL_DECODE", "no section tf_lite_prefill_decode"),
        (PLAIN, "tokenizer", "no section with a tokenizer"),
        (PLAIN, "metadata", "no section of metadata"),
        (Toy(prefills=(4,), embedder="every"), "EMBEDDER", "no section tf_lite_embedder"),
        (Toy(prefills=(4,), ring=True), "executor", "sliding window's size"),
    ],
)
def test_a_missing_section_is_named(load, toy, without, message):
    with pytest.raises(litegpu.ModelError, match=message):
        load(toy.litertlm(without=[without]))


def test_other_files_are_refused(load, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(piece_model())
    with pytest.raises(litegpu.InputError, match="give tokenizer="):
        load(PLAIN.tflite)
    with pytest.raises(litegpu.ModelError, match="no language model"):
        load(Toy(embedder="single").embedder_tflite, tokenizer=tmp_path)
    with pytest.raises(litegpu.ModelError, match="GGUF"):
        load(b"GGUF" + bytes(99))
    with pytest.raises(litegpu.ModelError, match="token 999, outside"):
        load(PLAIN.litertlm(stop_tokens=[{"token_ids": {"ids": [999]}}]))


def test_vision_and_audio_parts_are_named_as_unused(load):
    with pytest.warns(UserWarning, match="unused: .*tf_lite_vision_encoder"):
        model = load(PLAIN.litertlm(more=["VISION_ENCODER", "AUDIO_ADAPTER"]))
    assert sorted(model.report.notes) == [
        f"the bundle's tf_lite_{name} is unused" for name in ("audio_adapter", "vision_encoder")
    ]
