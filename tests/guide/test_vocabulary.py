"""Each kind of tokenizer gives the bytes that its own decoder does."""

import codecs
import importlib.resources
import io
import itertools
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import Vocabulary

TEXT = 'the cat said {"é": "日本 😀"}\n\tand the  dog sat'
CORPUS = ["the cat and the dog sat on the mat", "the café said é"] * 20


def text_of(vocab, ids):
    return b"".join(vocab.tokens[token] for token in ids).decode()


@pytest.fixture
def byte_level():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, 300, special_tokens=["<end>"], show_progress=False)
    tokenizer.add_tokens(["<think>", "two words"])
    return tokenizers.Tokenizer.from_str(tokenizer.to_str())


def test_byte_level_bpe(byte_level):
    vocab = Vocabulary.from_tokenizer(byte_level, stop_tokens=[0], size=320)
    text = TEXT + "<think>two words"
    assert text_of(vocab, byte_level.encode(text).ids) == text
    assert {bytes([byte]) for byte in range(256)} <= set(vocab.tokens)
    assert (vocab.tokens[0], vocab.stop_tokens, vocab.size) == (None, (0,), 320)
    assert vocab.special_tokens == {"<end>": 0}


def test_decode_can_keep_the_names_of_special_tokens():
    names = {"<think>": 1, "<end>": 3, "<past the logits>": 4}
    tokens = [b"a", None, None, None, None]
    vocab = Vocabulary(tokens, stop_tokens=3, size=4, special_tokens=names)
    row = [1, 0, 2, 0, 3, 3, 4, -1]
    assert (vocab.decode(row), vocab.decode(row, special=True)) == ("aa", "<think>aa")
    assert vocab.special_tokens == {"<think>": 1, "<end>": 3}
    assert vocab != Vocabulary(tokens, stop_tokens=3, size=4)
    assert Vocabulary([b"a", b"</s>"], stop_tokens=1).special_tokens == {"</s>": 1}


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["<a>"], TypeError, "must map names to ids"),
        ({1: "<a>"}, TypeError, "must map names to ids"),
        ({"<a>": 1.0}, TypeError, r"special_tokens\['<a>'\] must be a static int"),
        ({"<a>": 0}, ValueError, "a token that is None in tokens, got 0"),
        ({"<a>": -1}, ValueError, "a token that is None in tokens, got -1"),
    ],
)
def test_faulty_names_of_special_tokens(names, error, message):
    with pytest.raises(error, match=message):
        Vocabulary([b"a", None], stop_tokens=1, special_tokens=names)


def test_a_file_reads_the_same_with_a_byte_order_mark_and_crlf(byte_level, tmp_path):
    path = tmp_path / "tokenizer.json"
    document = byte_level.to_str(pretty=True).replace("\n", "\r\n")
    path.write_bytes(codecs.BOM_UTF8 + document.encode())
    expected = Vocabulary.from_tokenizer(byte_level, stop_tokens=0)
    assert Vocabulary.from_tokenizer(path, stop_tokens=0) == expected
    assert Vocabulary.from_tokenizer(str(path), stop_tokens=1) != expected
    with pytest.raises(ValueError, match="names no stop token"):
        Vocabulary.from_tokenizer(path)


def test_the_objects_of_tokenizers_1(byte_level):
    """They are imitated, since transformers cannot be installed beside that release."""

    class Tokenizer:
        model, decoder, to_str = byte_level.model, byte_level.decoder, byte_level.to_str

    class CompiledTokenizer:
        def __reduce__(self):
            return None, (byte_level.to_str().encode(),)

    expected = Vocabulary.from_tokenizer(byte_level, stop_tokens=0)
    assert Vocabulary.from_tokenizer(Tokenizer(), stop_tokens=0) == expected
    assert Vocabulary.from_tokenizer(CompiledTokenizer(), stop_tokens=0) == expected


def test_transformers(byte_level):
    transformers = pytest.importorskip("transformers")
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level, eos_token="<end>")
    assert Vocabulary.from_tokenizer(wrapped) == Vocabulary.from_tokenizer(
        byte_level, stop_tokens=0
    )


def test_added_tokens_can_be_made_special(byte_level):
    think = byte_level.token_to_id("<think>")
    vocab = Vocabulary.from_tokenizer(byte_level, stop_tokens=0, special_tokens={"<think>": think})
    assert vocab.tokens[think:] == (None, b"two words")
    assert vocab.special_tokens == {"<end>": 0, "<think>": think}
    for token in (-1, think + 2):
        with pytest.raises(ValueError, match=rf"\['<a>'\] must be an id from 0 to {think + 1}"):
            Vocabulary.from_tokenizer(byte_level, stop_tokens=0, special_tokens={"<a>": token})
    with pytest.raises(TypeError, match="must map names to ids"):
        Vocabulary.from_tokenizer(byte_level, stop_tokens=0, special_tokens=["<think>"])


@pytest.mark.parametrize("model", ["BPE", "WordLevel"])
def test_a_normalized_added_token_has_the_bytes_that_it_decodes_to(model, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    steps, pieces = tokenizers.normalizers, {"a": 0, "▁": 1}
    arguments = (pieces, []) if model == "BPE" else (pieces, "▁")
    tokenizer = tokenizers.Tokenizer(getattr(tokenizers.models, model)(*arguments))
    tokenizer.normalizer = steps.Sequence(
        [
            steps.Strip(),
            steps.Prepend("▁"),
            steps.Replace(" ", "▁"),
            steps.Lowercase(),
            steps.NFKC(),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.Replace("▁", " ")
    tokenizer.add_tokens([tokenizers.AddedToken(" <A ﬁ>", normalized=True)])
    tokenizer.add_tokens([tokenizers.AddedToken("<B ﬁ>", normalized=False)])
    tokenizer.add_special_tokens([tokenizers.AddedToken("<END>", normalized=True)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for source in (tokenizer, tmp_path / "tokenizer.json"):
        vocab = Vocabulary.from_tokenizer(source, stop_tokens=4)
        assert vocab.decode([0, 2, 3]) == tokenizer.decode([0, 2, 3])
        assert vocab.special_tokens["<END>"] == 4


def test_stop_tokens_come_from_the_generation_config_too(byte_level, tmp_path):
    transformers = pytest.importorskip("transformers")
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level, eos_token="<end>")
    wrapped.save_pretrained(tmp_path)
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert Vocabulary.from_tokenizer(loaded).stop_tokens == (0,)

    config = tmp_path / "generation_config.json"
    config.write_bytes(codecs.BOM_UTF8 + b'{\r\n"eos_token_id": [7, 0, 100000]\r\n}')
    assert Vocabulary.from_tokenizer(loaded).stop_tokens == (0, 7)
    assert Vocabulary.from_tokenizer(tmp_path / "tokenizer.json").stop_tokens == (7, 0)
    for broken in ("{", "[]", '{"eos_token_id": "<end>"}'):
        config.write_text(broken)
        with pytest.raises(ValueError, match=r"stop tokens in .*generation_config\.json"):
            Vocabulary.from_tokenizer(loaded)
    assert Vocabulary.from_tokenizer(loaded, stop_tokens=5).stop_tokens == (5,)


def test_a_generation_config_is_found_in_the_hubs_cache(byte_level, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level, eos_token="<end>", name_or_path="owner/model"
    )
    assert Vocabulary.from_tokenizer(wrapped).stop_tokens == (0,)
    files = {"refs/main": "abc", "snapshots/abc/generation_config.json": '{"eos_token_id": 9}'}
    for name, content in files.items():
        path = tmp_path / "models--owner--model" / name
        path.parent.mkdir(parents=True)
        path.write_text(content)
    assert Vocabulary.from_tokenizer(wrapped).stop_tokens == (0, 9)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("tekken_240911.json", ""), ("mistral_instruct_tokenizer_241114.model.v7", " ")],
)
def test_mistral_common(name, prefix):
    pytest.importorskip("mistral_common")
    transformers = pytest.importorskip("transformers")
    path = importlib.resources.files("mistral_common") / "data" / name
    backend = transformers.MistralCommonBackend(path)
    tokenizer = backend.tokenizer.instruct_tokenizer.tokenizer
    vocab = Vocabulary.from_tokenizer(tokenizer)
    assert text_of(vocab, tokenizer.encode(TEXT, bos=False, eos=False)) == prefix + TEXT
    assert (vocab.size, vocab.stop_tokens) == (tokenizer.n_words, (2,))
    assert vocab.special_tokens["[INST]"] == 3
    assert Vocabulary.from_tokenizer(backend) == vocab


def test_tiktoken():
    tiktoken = pytest.importorskip("tiktoken")
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"th": 256, b"the": 257}
    encoding = tiktoken.Encoding(
        "test", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 260}
    )
    vocab = Vocabulary.from_tokenizer(encoding)
    assert text_of(vocab, encoding.encode(TEXT)) == TEXT
    assert (vocab.tokens[257:], vocab.stop_tokens) == ((b"the", None, None, None), (260,))
    assert vocab.special_tokens == {"<|endoftext|>": 260}


@pytest.fixture
def sentencepiece_model():
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_transformers_over_sentencepiece(sentencepiece_model, tmp_path):
    backend = pytest.importorskip("transformers.tokenization_utils_sentencepiece")
    path = tmp_path / "tokenizer.model"
    path.write_bytes(sentencepiece_model.serialized_model_proto())
    wrapped = backend.SentencePieceBackend(vocab_file=str(path), eos_token="</s>")
    wrapped.add_tokens(["<think>"])
    vocab = Vocabulary.from_tokenizer(wrapped)
    assert vocab.tokens == (*Vocabulary.from_tokenizer(sentencepiece_model).tokens, b"<think>")
    assert vocab.stop_tokens == (2,)
    assert vocab.special_tokens == {"<unk>": 0, "<s>": 1, "</s>": 2}


def test_sentencepiece(sentencepiece_model):
    processor = sentencepiece_model
    vocab = Vocabulary.from_tokenizer(processor)
    assert text_of(vocab, processor.encode(TEXT)) == " " + TEXT
    assert vocab.tokens[processor.piece_to_id("▁the")] == b" the"
    assert vocab.tokens[processor.piece_to_id("<0x0A>")] == b"\n"
    assert (vocab.tokens[:3], vocab.stop_tokens) == ((None, None, None), (2,))
    assert vocab.special_tokens == {"<unk>": 0, "<s>": 1, "</s>": 2}


LLAMA_DECODER = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ],
}


@pytest.mark.parametrize(
    ("model", "decoder", "expected"),
    [
        (
            {"vocab": {"<unk>": 0, "▁the": 1, "<0x0A>": 2}, "unk_token": "<unk>"},
            LLAMA_DECODER,
            (None, b" the", b"\n"),
        ),
        (
            {"vocab": [["<unk>", 0], ["▁a", -1], ["<0x0A>", -2]], "unk_id": 0},
            {"type": "Metaspace", "replacement": "▁"},
            (None, b" a", b"<0x0A>"),
        ),
        (
            {"vocab": {"a": 1, "b</w>": 2}},
            {"type": "BPEDecoder", "suffix": "</w>"},
            (None, b"a", b"b "),
        ),
    ],
)
def test_decoders(model, decoder, expected, tmp_path):
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps({"model": model, "decoder": decoder}))
    assert Vocabulary.from_tokenizer(path, stop_tokens=0).tokens == expected


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('{"model":\n}', "line 2 column 1"),
        ('{"eos_token": "</s>"}', "no field 'model'"),
        ('{"model": {"vocab": {"a": 0}}}', "no decoder"),
        ('{"model": {"vocab": {"a": 0}}, "decoder": {"type": "CTC"}}', "CTC.*not supported"),
        ('{"model": {"vocab": {"a": 0}}, "decoder": {"type": "WordPiece"}}', "its first token"),
        ('{"model": {"vocab": {"a": 10000000000}}}', "token ids from 0"),
        ('{"model": {"vocab": {"a": true}}}', "token ids from 0"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(document, message, tmp_path):
    path = tmp_path / "broken.json"
    path.write_text(document)
    with pytest.raises(ValueError, match=f"broken.json.*{message}"):
        Vocabulary.from_tokenizer(path, stop_tokens=0)


@pytest.mark.parametrize(
    ("tokens", "options", "error", "message"),
    [
        (["a", None], {"stop_tokens": 1}, TypeError, r"tokens\[0\] must be bytes"),
        ([b"a", None], {"stop_tokens": []}, ValueError, "stop_tokens"),
        ([b"a", None], {"stop_tokens": [2], "size": 4}, ValueError, "stop_tokens"),
        ([b"a", None], {"stop_tokens": [2**70]}, ValueError, "stop_tokens must be .* 0 to 1"),
        ([b"a", None], {"stop_tokens": 1, "size": True}, TypeError, "size must be a static int"),
        ([b"a", None], {"stop_tokens": 1, "size": np.array(2.0)}, TypeError, "size must be"),
        ([b"a", None], {"stop_tokens": 1, "size": np.array([2])}, TypeError, "size must be"),
        ([b"a", None], {"stop_tokens": 1, "size": 2**24 + 1}, ValueError, "size .* to 16777216"),
        (7, {"stop_tokens": 0}, TypeError, "tokens must list .* got int"),
        (b"ab", {"stop_tokens": 0}, TypeError, "tokens must list .* got bytes"),
        ({b"a", b"b"}, {"stop_tokens": 0}, TypeError, "order of their ids, got set"),
        ({b"a": 1, b"b": 0}, {"stop_tokens": 0}, TypeError, "order of their ids, got dict"),
        (itertools.repeat(b"a"), {"stop_tokens": 0}, ValueError, "limit of 16,777,216 tokens"),
        ([bytes(1 << 16)] * 20_000, {"stop_tokens": 0}, ValueError, "limit of .* bytes in all"),
        ([None, b"a"], {"stop_tokens": 0, "size": 1}, ValueError, "size"),
    ],
)
def test_bad_arguments(tokens, options, error, message):
    with pytest.raises(error, match=message):
        Vocabulary(tokens, **options)


NOT_IDS = [
    *[b"</s>", "</s>", bytearray(b"</s>"), memoryview(b"</s>"), np.bytes_(b"</s>")],
    *[[b"</s>"], [bytearray(b"</s>")], np.array([b"</s>"]), {"</s>": 2}],
    *[True, np.True_, [2, True], np.array([True, False]), 2.0, [2.0], [2, None]],
]


@pytest.mark.parametrize("value", NOT_IDS, ids=lambda value: type(value).__name__)
def test_text_bools_and_floats_are_not_ids(value):
    with pytest.raises(TypeError, match=r"Vocabulary: .*stop_tokens must"):
        Vocabulary([None] * 256, stop_tokens=value)
    with pytest.raises(ValueError, match=r"Vocabulary\.decode: .*tokens must"):
        Vocabulary([b"a"] * 256, stop_tokens=0).decode(value)


def test_a_tokenizers_stop_token_is_not_given_as_text(byte_level):
    with pytest.raises(TypeError, match="stop_tokens must hold token ids, got the text b'<end>'"):
        Vocabulary.from_tokenizer(byte_level, stop_tokens=b"<end>")


def test_ids_and_sizes_may_be_integers_of_any_kind():
    for ids in [
        [np.uint64(2), 1],
        np.array([[2], [1]], np.uint8),
        jnp.array([2, 1, 2]),
        [jnp.int32(2), [np.array(1)]],
        range(2, 0, -1),
        iter([2, 1]),
    ]:
        vocab = Vocabulary({b"a": 0, b"b": 1, b"c": 2}, stop_tokens=ids, size=np.uint8(200))
        assert repr((vocab.stop_tokens, vocab.size)) == "((2, 1), 200)"
    assert vocab.decode([np.uint64(0), -1, 2**70, jnp.int32(0)]) == "aa"


def test_traced_and_symbolic_numbers_are_named():
    vocab = Vocabulary([b"a", None], stop_tokens=1)
    with pytest.raises(TypeError, match="stop_tokens must be a static int, got a traced"):
        jax.eval_shape(lambda token: Vocabulary(vocab.tokens, stop_tokens=token), 1)
    with pytest.raises(ValueError, match="decode: tokens must hold static ints, got a traced"):
        jax.eval_shape(vocab.decode, np.zeros(2, int))
    with pytest.raises(TypeError, match="size must be a static int, got width"):
        Vocabulary(vocab.tokens, stop_tokens=1, size=jax.export.symbolic_shape("width")[0])


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="got dict"):
        Vocabulary.from_tokenizer({"a": 0})


def test_a_models_name_is_not_a_path():
    with pytest.raises(FileNotFoundError, match=r"AutoTokenizer\.from_pretrained"):
        Vocabulary.from_tokenizer("owner/model")


def test_decode_leaves_out_ids_without_text():
    vocab = Vocabulary([b"\xc3", b"\xa9", None, b"</s>"], stop_tokens=3, size=8)
    assert vocab.decode([0, 2, 1, 3, -1, 7]) == "é"
    for not_a_row in (0, [[0, 1]], [[0, 1], [2]], types.SimpleNamespace(tokens=[[0, 1]])):
        with pytest.raises(ValueError, match=r"decode: tokens must be one row, int\[N\], got"):
            vocab.decode(not_a_row)
