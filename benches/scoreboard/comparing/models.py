"""The models, each with its data and the layers into which bugs are put."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional

BATCH, CLASSES = 4, 10
TEXT = (
    "The ferry left the harbour at dawn, and the gulls followed it as far as the lighthouse. "
    "Most of the passengers slept. A girl in a yellow coat counted the waves until she lost her "
    "place, and then began again. By noon the wind had turned, and the captain, who had crossed "
    "these waters for thirty years, ordered the hatches closed. Nobody argued with him. In the "
    "galley the cook tied down his pots and sang a song about a farmer who sold his cow for a map. "
    "The island appeared late in the afternoon, low and green, with one white house on its shore. "
    "A dog waited on the pier. It had waited there every Thursday since the spring, and it knew "
    "the sound of the engine long before anyone else could hear it. When the ropes were thrown, "
    "the girl was the first to jump, and the dog, forgetting its age, ran in circles around her. "
    "They walked up the hill together while the rain came in from the west and hid the mainland."
)


@dataclass
class Subject:
    build: Callable[[], nn.Module]
    # Takes a step, and gives the model's keyword arguments and the labels.
    batch: Callable[[int], tuple[dict[str, torch.Tensor], torch.Tensor]]
    optimizer: Callable[..., torch.optim.Optimizer]
    # The class of the blocks that are checkpointed or sharded.
    block: str
    # For each role that a bug needs, a layer. "before X" is the layer whose output X takes.
    layers: dict[str, str] = field(default_factory=dict)


def loaded_once(load):
    cached = functools.cache(load)
    return lambda: copy.deepcopy(cached())


def labels_of(step):
    return torch.randint(CLASSES, (BATCH,), generator=torch.Generator().manual_seed(step))


def adamw(parameters, lr=5e-5, **options):
    return torch.optim.AdamW(parameters, lr, **options)


def sgd(parameters, lr=1e-3, **options):
    return torch.optim.SGD(parameters, lr, momentum=0.9, **options)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1, self.act1 = nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2, self.act2 = nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x)))))
        return self.act2(y + (x if self.downsample is None else self.downsample(x)))


class ResNet18(nn.Module):
    """With the names of timm's checkpoint."""

    def __init__(self, width=64, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.act1, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        for stage in range(4):
            inputs, outputs = width << max(stage - 1, 0), width << stage
            blocks = nn.Sequential(Residual(inputs, outputs), Residual(outputs, outputs))
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, images):
        x = self.maxpool(self.act1(self.bn1(self.conv1(images))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained_resnet():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


@functools.cache
def photograph():
    from matplotlib import cbook, image

    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = torch.tensor(image.imread(file, "jpg")).permute(2, 0, 1)
    return functional.avg_pool2d((pixels / 255 - 0.45) / 0.225, 3)


def crops(step, size=64, name="images"):
    corners = torch.randint(100, (BATCH, 2), generator=torch.Generator().manual_seed(step))
    images = [photograph()[:, y : y + size, x : x + size] for y, x in corners]
    return {name: torch.stack(images)}, labels_of(step)


def pretrained_text_model(name, head="AutoModelForSequenceClassification", **options):
    import transformers

    torch.manual_seed(0)
    return getattr(transformers, head).from_pretrained(name, **options)


@functools.cache
def tokens_of(name):
    from transformers import AutoTokenizer

    return torch.tensor(AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"])


def passages(tokens, step, length=16):
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - length, (BATCH,), generator=generator)
    ids = torch.stack([tokens[start : start + length] for start in starts])
    mask = torch.ones_like(ids)
    mask[::2, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask}, labels_of(step)


def next_tokens(step):
    ids = passages(tokens_of(GPT2), step, 9)[0]["input_ids"]
    return {"input_ids": ids[:, :-1]}, ids[:, 1:]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm1, self.up, self.act = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU()
        self.down, self.norm2 = nn.Linear(2 * width, width), nn.LayerNorm(width)

    def forward(self, x, mask):
        heads = [
            f(x).unflatten(2, (2, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        ]
        mixed = functional.scaled_dot_product_attention(*heads, mask[:, None, None].bool())
        x = self.norm1(x + self.out(mixed.transpose(1, 2).flatten(2)))
        return self.norm2(x + self.down(self.act(self.up(x))))


class SmallTransformer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.words, self.positions = nn.Embedding(128, width), nn.Embedding(17, width)
        for embedding in self.words, self.positions:
            nn.init.normal_(embedding.weight, std=0.02)
        self.norm, self.blocks = nn.LayerNorm(width), nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, input_ids, attention_mask):
        x = self.norm(self.words(input_ids) + self.positions(torch.arange(input_ids.shape[1])))
        for block in self.blocks:
            x = block(x, attention_mask)
        return self.head(x.mean(1))


def seeded(build):
    torch.manual_seed(0)
    return build()


RESNET_LAYERS = {
    "first norm": "bn1",
    "norm": "layer2.1.bn1",
    "before norm": "layer2.1.conv1",
    "activation": "layer3.0.act1",
    "before activation": "layer3.0.bn1",
    "matrix": "layer1.1.conv2",
    "late matrix": "layer4.0.conv2",
    "before late matrix": "layer4.0.act1",
    "biased": "fc",
    "pool": "maxpool",
}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
_BERT = "bert.encoder.layer"

SUBJECTS = {
    "minilm": Subject(
        loaded_once(
            lambda: pretrained_text_model(
                MINILM, num_labels=CLASSES, hidden_dropout_prob=0, attention_probs_dropout_prob=0
            )
        ),
        lambda step: passages(tokens_of(MINILM), step),
        adamw,
        "BertLayer",
        {
            "first norm": "bert.embeddings.LayerNorm",
            "positions": "bert.embeddings.position_embeddings",
            "norm": f"{_BERT}.2.output.LayerNorm",
            "before norm": f"{_BERT}.2.output.dropout",
            "activation": f"{_BERT}.3.intermediate.intermediate_act_fn",
            "before activation": f"{_BERT}.3.intermediate.dense",
            "matrix": f"{_BERT}.1.attention.output.dense",
            "late matrix": f"{_BERT}.4.output.dense",
            "before late matrix": f"{_BERT}.4.intermediate.intermediate_act_fn",
            "biased": f"{_BERT}.4.attention.self.value",
        },
    ),
    "distilgpt2": Subject(
        loaded_once(
            lambda: pretrained_text_model(
                GPT2, "AutoModelForCausalLM", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
            )
        ),
        next_tokens,
        adamw,
        "GPT2Block",
        {
            "first norm": "transformer.h.0.ln_1",
            "positions": "transformer.wpe",
            "norm": "transformer.ln_f",
            "before norm": "transformer.h.5.mlp.dropout",
            "activation": "transformer.h.3.mlp.act",
            "before activation": "transformer.h.3.mlp.c_fc",
            "matrix": "transformer.h.1.attn.c_proj",
            "late matrix": "transformer.h.4.mlp.c_proj",
            "before late matrix": "transformer.h.4.mlp.act",
            "biased": "transformer.h.4.attn.c_attn",
        },
    ),
    "resnet18": Subject(loaded_once(pretrained_resnet), crops, sgd, "Residual", RESNET_LAYERS),
    "small-transformer": Subject(
        lambda: seeded(SmallTransformer),
        lambda step: passages(torch.tensor([*TEXT.encode()]), step),
        adamw,
        "Block",
        {
            "first norm": "norm",
            "positions": "positions",
            "norm": "blocks.0.norm2",
            "before norm": "blocks.0.down",
            "activation": "blocks.1.act",
            "before activation": "blocks.1.up",
            "matrix": "blocks.0.out",
            "late matrix": "blocks.1.down",
            "before late matrix": "blocks.1.act",
            "biased": "blocks.1.value",
        },
    ),
    "small-resnet": Subject(
        lambda: seeded(lambda: ResNet18(8, CLASSES)), crops, sgd, "Residual", RESNET_LAYERS
    ),
}
