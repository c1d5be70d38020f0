"""Pretrained models, each with a task and the settings that people fine-tune it with."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.nn import functional

from scoreboard.pretrained import data


class FineTune(NamedTuple):
    """`loss` draws a batch and runs the model on it."""

    model: nn.Module
    loss: Callable[[], torch.Tensor]
    learning_rate: float


def distilgpt2():
    name = "distilbert/distilgpt2"
    return _next_word(name, transformers.AutoModelForCausalLM.from_pretrained(name), 5e-5)


def smollm2_with_lora():
    import peft  # The cases that CI runs do without it.

    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    return _next_word(name, peft.get_peft_model(model, adapters), 5e-4)


def distilbert():
    """A new head tells whether a paragraph quotes code."""
    name = "distilbert/distilbert-base-uncased"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    encode = _encoder(name)

    def loss():
        texts = data.draw(data.paragraphs(), 4)
        labels = torch.tensor([int('"' in text) for text in texts])
        return model(**encode(texts), labels=labels).loss

    return FineTune(model, loss, 5e-5)


def minilm():
    """The two halves of a paragraph are to have near embeddings."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, encode = transformers.AutoModel.from_pretrained(name), _encoder(name)

    def loss():
        firsts, seconds = _halves(4)
        batch = encode(firsts + seconds)
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        queries, answers = functional.normalize(states.sum(1)).chunk(2)
        return functional.cross_entropy(20 * queries @ answers.T, torch.arange(len(firsts)))

    return FineTune(model, loss, 2e-5)


def t5_small():
    """It goes on with a paragraph."""
    name = "google-t5/t5-small"
    model, encode = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), _encoder(name)

    def loss():
        firsts, seconds = _halves(2)
        return model(**encode(firsts), labels=_labels(encode(seconds))).loss

    return FineTune(model, loss, 3e-4)


def resnet_18():
    return _photographs("microsoft/resnet-18", 8, 64, 1e-3)


def resnet_50():
    return _photographs("microsoft/resnet-50", 4, 64, 1e-4)


def dinov2_small():
    return _photographs("facebook/dinov2-small", 4, 70, 1e-5)


def whisper_tiny():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name, language="en")

    def loss():
        [(samples, words)] = data.draw(data.utterances(), 1)
        batch = processor(samples, text=words, sampling_rate=data.SAMPLE_RATE, return_tensors="pt")
        # The model puts the first token back.
        return model(batch["input_features"], labels=batch["labels"][:, 1:]).loss

    return FineTune(model, loss, 1e-5)


def wav2vec2():
    """Its convolutions are frozen, and it drops whole layers at random."""
    name = "facebook/wav2vec2-base-960h"
    # The checkpoint lacks the vector that masks would be filled with.
    model = transformers.Wav2Vec2ForCTC.from_pretrained(name, mask_time_prob=0.0)
    model.freeze_feature_encoder()
    processor = transformers.Wav2Vec2Processor.from_pretrained(name)
    short = [each for each in data.utterances() if len(each[0]) < 4 * data.SAMPLE_RATE]

    def loss():
        [(samples, words)] = data.draw(short, 1)
        options = {"sampling_rate": data.SAMPLE_RATE, "return_tensors": "pt"}
        return model(**processor(samples, text=words.upper(), **options)).loss

    return FineTune(model, loss, 1e-5)


def _next_word(name, model, learning_rate):
    encode = _encoder(name)

    def loss():
        batch = encode(data.draw(data.paragraphs(), 2))
        return model(**batch, labels=_labels(batch)).loss

    return FineTune(model, loss, learning_rate)


def _photographs(name, count, size, learning_rate):
    """A new head tells which photograph a piece is from."""
    model = transformers.AutoModelForImageClassification.from_pretrained(
        name, num_labels=len(data.PHOTOGRAPHS), ignore_mismatched_sizes=True
    )

    def loss():
        images, labels = data.crops(count, size)
        return model(images, labels=labels).loss

    return FineTune(model, loss, learning_rate)


def _encoder(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": True, "truncation": True, "max_length": 24, "return_tensors": "pt"}
    return lambda texts: tokenizer(texts, **options)


def _halves(count):
    split = [text.split() for text in data.draw(data.paragraphs(), count)]
    firsts = [" ".join(words[: len(words) // 2]) for words in split]
    return firsts, [" ".join(words[len(words) // 2 :]) for words in split]


def _labels(batch):
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
