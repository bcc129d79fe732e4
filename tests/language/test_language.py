import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import ROOT, play, raises
from texts import SIZES, WORDS, save_clip, save_siglip, save_tokenizer, save_writer
from torch.testing import assert_close
from transformers import BertConfig, BertModel, CLIPTextModelWithProjection

from fedpeel import InputError
from fedpeel.strategies.language import (
    PhraseSource,
    as_toml,
    embed,
    encoders,
    semantic_space,
    writers,
)
from fedpeel.strategies.language.names import in_words
from fedpeel.strategies.language.prompts import Prompted

TEXTS = ["a photo of a 3", "red", "a tall furry stroke"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPEEL_CACHE", str(tmp_path / "cache"))


def test_clip_gives_its_own_text_embedding_and_is_asked_once(monkeypatch):
    model, tokenizer = save_clip("clip")
    ids = [tokenizer(text, return_tensors="pt")["input_ids"] for text in TEXTS]
    outputs = map(model.get_text_features, ids)  # tensors before transformers 5
    expected = torch.cat([getattr(each, "pooler_output", each) for each in outputs])
    assert_close(embed("clip", TEXTS), expected)
    monkeypatch.delattr(encoders, "_loaded")
    assert_close(embed("clip", TEXTS), expected)
    assert_close(embed("clip", [*TEXTS[::-1], "red"]), expected[[2, 1, 0, 1]])


def test_a_folder_with_only_clips_text_half_gives_the_same_embedding():
    model, _ = save_clip("clip")
    model.config.text_config.projection_dim = model.config.projection_dim
    half = CLIPTextModelWithProjection(model.config.text_config)
    half.load_state_dict(model.state_dict(), strict=False)
    half.save_pretrained("half")
    save_tokenizer("half", ends=True)
    assert_close(embed("half", TEXTS), embed("clip", TEXTS))


def test_siglip_gives_the_embedding_that_it_matches_with_images():
    model, tokenizer = save_siglip("siglip")
    ids = tokenizer(TEXTS, padding="max_length", max_length=12, return_tensors="pt")["input_ids"]
    expected = model(input_ids=ids, pixel_values=torch.zeros(1, 3, 8, 8)).text_embeds
    assert_close(torch.nn.functional.normalize(embed("siglip", TEXTS)), expected)


def test_a_prompt_leaves_the_class_name_in_place_when_the_tokenizer_has_no_start_token():
    save_clip("clip")
    prompted = Prompted("clip", [["a photo of a 3"], ["a photo of a 7"]])
    three, seven = prompted(torch.zeros(2, 4, prompted.width))
    assert (three - seven).abs().max() > 0.01


def test_another_encoder_gives_the_mean_of_its_tokens_and_a_changed_one_is_asked_again():
    tokenizer = save_tokenizer("bert", ends=True)
    ids = [tokenizer(text, return_tensors="pt")["input_ids"] for text in TEXTS]
    for _ in range(2):
        model = BertModel(BertConfig(vocab_size=len(WORDS), **SIZES)).eval()
        model.save_pretrained("bert")
        expected = torch.cat([model(own).last_hidden_state.mean(1) for own in ids])
        assert_close(embed("bert", TEXTS), expected)


@pytest.mark.parametrize("size", [6, 20])
def test_a_worked_space(monkeypatch, size):
    axes = torch.eye(10)
    vectors = {"p0": axes[0], "p1": axes[1], "p2": axes[2], "red": axes[3], "round": axes[5]}
    vectors["scarlet"] = axes[3] + 0.1 * axes[4]
    monkeypatch.setattr(
        "fedpeel.strategies.language.space.embed",
        lambda _, texts: torch.stack([vectors[t] + 5 * axes[9] for t in texts]),
    )
    phrases = {"a": ["red"], "b": ["scarlet", "round"], "c": ["round"]}
    space, names = semantic_space("any", ["p0", "p1", "p2"], phrases, 2, size)
    # Three centred unit vectors lie 120° apart, however near the raw ones were.
    assert_close(space["class_vectors"] @ space["class_vectors"].T, 1.5 * torch.eye(3) - 0.5)
    shape = names.index("round")
    assert space["associations"][:, [1 - shape, shape]].int().tolist() == [[1, 0], [1, 1], [0, 1]]
    assert space["attributes"].shape == (2, size)


def test_the_shipped_phrases_are_four_to_six_a_class():
    shipped = tomllib.loads((ROOT / "fedpeel/strategies/language/shipped.toml").read_text("utf-8"))
    assert [len(table) for table in shipped.values()] == [10, 10, 100, 7, 11, 200]
    assert all(4 <= len(set(own)) <= 6 for table in shipped.values() for own in table.values())
    phrases, origin = PhraseSource().of(["Back Pack", "mouse"])
    assert ("Office-Caltech" in origin, "a thin cable" in phrases["mouse"]) == (True, True)
    with raises("strategy.no-phrases", "benign", "strategy.phrases.file"):
        PhraseSource().of(["benign", "malignant"])


def test_tiny_imagenet_has_phrases_and_words_under_its_published_names():
    published = tomllib.loads(
        (ROOT / "fedpeel/strategies/language/wordnet.toml").read_text("utf-8")
    )
    phrases, origin = PhraseSource().of(list(published))
    assert ("Tiny-ImageNet" in origin, len(phrases)) == (True, 200)
    assert "bright orange scales" in phrases["n01443537"]
    assert [in_words("n02124075"), in_words("sea_slug")] == ["Egyptian cat", "sea slug"]


def test_fedtsp_loads_its_encoder_once(monkeypatch):
    save_clip("clip")
    loads, load = [], encoders._loaded
    monkeypatch.setattr(encoders, "_loaded", lambda *a, **k: loads.append(a) or load(*a, **k))
    play("run", strategy={"name": "fedtsp", "encoder": "./clip"}, rounds=3)
    assert len(loads) == 1


WORDY = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8)


@given(st.dictionaries(WORDY, st.lists(WORDY, min_size=1, max_size=3), min_size=1, max_size=3))
def test_saved_phrases_read_back(phrases):
    assert tomllib.loads(as_toml(phrases, "Two\nlines.")) == phrases


@pytest.mark.parametrize(
    ("text", "code", "named"),
    [
        ('cat = ["fur"]', "strategy.no-phrases", "dog"),
        ("dog = 3", "strategy.bad-phrases", "`dog`"),
    ],
)
def test_a_bad_file_of_phrases_is_explained(text, code, named):
    Path("phrases.toml").write_text(text)
    with raises(code, named):
        PhraseSource(file="phrases.toml").of(["cat", "dog"])


def test_a_file_of_phrases_that_is_not_toml_is_refused_with_an_example():
    Path("phrases.toml").write_text("dog: fur")
    with pytest.raises(InputError, match="floppy ears"):
        PhraseSource(file="phrases.toml").of(["dog"])


@pytest.mark.parametrize(
    "reply",
    [
        "Here they are:\n1. Red fur\n2) **Long tail**\n\n3. 4 legs.\n4. wet nose",
        "- red fur\n* long tail\n• 4 legs\n- wet nose\n- Red fur",
        '```json\n["red fur", "long tail", "4 legs", "wet nose"]\n```',
        "<think>a\nb\nc\nd</think>red fur, long tail; 4 legs, wet nose.",
        "they ask\nfor a list\nof four\nor six\n</think>\n\nred fur, long tail, 4 legs, wet nose",
        "red fur\nlong tail\n4 legs\nwet nose\n<think>\nwait\nis that enough",
    ],
)
def test_a_reply_is_read_in_any_usual_form(reply):
    assert writers.phrases_in(reply) == ["red fur", "long tail", "4 legs", "wet nose"]


def test_a_local_model_writes_phrases_and_a_useless_or_slow_one_is_refused():
    questions = [each.format("cat") for each in writers._QUESTIONS]
    save_writer("good", questions, "red , round , tall , furry")
    assert PhraseSource(writer="good").of(["cat"])[0] == {"cat": ["red", "round", "tall", "furry"]}
    with raises("strategy.writer-too-slow", "good"):
        PhraseSource(writer="good", timeout=1e-6).of(["dog"])
    save_writer("bad", questions, "red")
    with raises("strategy.too-few-phrases", "`cat`"):
        PhraseSource(writer="bad").of(["cat"])


@pytest.mark.parametrize(
    ("opening", "opened", "thoughts"),
    [
        ("<think>", "<think>", "stroke , loop , a , of , photo </think>"),
        ("<think>{% if enable_thinking is false %}</think>{% endif %}", "<think></think>", ""),
    ],
    ids=["always thinks", "can be told not to"],
)
def test_a_local_reasoning_models_thoughts_are_no_phrases(opening, opened, thoughts, monkeypatch):
    monkeypatch.setattr(writers, "_MOST_TOKENS", 8)  # too few for the thoughts
    question, template = writers._QUESTIONS[0].format("cat"), "{{ messages[0].content }} " + opening
    answer = f"{thoughts} red , round , tall , furry"
    save_writer("thinker", [f"{question} {opened}"], answer, template)
    found, _ = PhraseSource(writer="thinker").of(["cat"])
    assert found == {"cat": ["red", "round", "tall", "furry"]}
