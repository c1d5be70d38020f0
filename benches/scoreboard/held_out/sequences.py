"""Models of text and other sequences."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, SparseAdam
from torch.utils.checkpoint import checkpoint

from tallyboard.training import Monitor, watch

from scoreboard.held_out.common import VOCABULARY, above, below, descend, mlp, text


class Transformer(nn.Module):
    def __init__(self, depth, layer_drop=0.0):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, 16), nn.Embedding(64, 16)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, VOCABULARY)
        self.layer_drop = layer_drop

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            if not self.training or torch.rand(()) >= self.layer_drop:
                x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])


def truncated_backpropagation(directory):
    """An LSTM that carries its detached state along, with SGD written by hand at a high rate."""
    model = nn.ModuleList(
        [nn.Embedding(VOCABULARY, 16), nn.LSTM(16, 24), nn.Linear(24, VOCABULARY)]
    )
    embed, lstm, head = model
    corpus, step = text(8, 401).T, 0
    with Monitor(directory, model, summary_interval=20, distribution_interval=40) as monitor:
        for epoch in range(4):
            state = None
            for start in range(0, 400, 10):
                model.zero_grad()
                output, state = lstm(embed(corpus[start : start + 10]), state)
                state = tuple(each.detach() for each in state)
                loss = F.cross_entropy(head(output).mT, corpus[start + 1 : start + 11])
                loss.backward()
                monitor.before_clipping()
                nn.utils.clip_grad_norm_(model.parameters(), 0.25)
                for parameter in model.parameters():
                    parameter.data.add_(parameter.grad, alpha=-10 / 2**epoch)
                monitor.on_batch_end(step, {"loss": loss, "perplexity": loss.exp()})
                step += 1
            monitor.on_epoch_end(epoch)
    below(loss, 1.5)


def seq2seq(directory):
    """Reverses tokens, with attention, tied weights and an optimizer for each half."""
    embed, head = nn.Embedding(10, 24, padding_idx=0), nn.Linear(24, 10)
    head.weight = embed.weight
    encoder = nn.ModuleList([embed, nn.GRU(24, 24, batch_first=True)])
    decoder = nn.ModuleList([nn.GRU(24, 24, batch_first=True), nn.Linear(48, 24)])
    model = nn.ModuleDict({"encoder": encoder, "decoder": decoder, "head": head})
    optimizers = Adam(encoder.parameters(), 1e-2), Adam([*decoder.parameters(), head.bias], 1e-2)
    with Monitor(directory, model, list(optimizers), distribution_interval=50) as monitor:
        for step in range(150):
            source = torch.randint(1, 10, (16, 4))
            memory, state = encoder[1](embed(source))
            output, _ = decoder[0](embed(F.pad(source.flip(1), (1, -1))), state)
            context = (output @ memory.mT).softmax(2) @ memory
            logits = head(decoder[1](torch.cat([output, context], 2)).tanh())
            loss = F.nll_loss(logits.log_softmax(2).mT, source.flip(1), ignore_index=0)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, 0.7)


def ctc(directory):
    """Reads symbols from frames on a decibel scale, with no alignment given."""
    model = nn.Sequential(
        *[nn.BatchNorm1d(12), nn.Conv1d(12, 24, 3, padding=1), nn.Hardtanh(0, 20)],
        *[nn.Conv1d(24, 7, 1), nn.LogSoftmax(1)],
    )
    optimizer, sounds = AdamW(model.parameters(), 1e-2), torch.randn(7, 12)
    with watch(directory, model, optimizer, flight_recorder=20):
        for _ in range(200):
            symbols = torch.randint(1, 7, (8, 4))
            frames = sounds[F.pad(symbols[..., None].expand(8, 4, 2), (0, 1)).flatten(1)]
            decibels = 15 * (frames + 0.3 * torch.randn_like(frames)).mT - 50
            loss = F.ctc_loss(model(decibels).permute(2, 0, 1), symbols, [12] * 8, [4] * 8)
            descend(optimizer, loss)
    below(loss, 0.3)


def crf(directory):
    """A tagger whose transitions are a bare parameter, with -10,000 for a forbidden one."""
    model = nn.Sequential(nn.Embedding(VOCABULARY, 12), nn.Dropout(0.1), nn.Linear(12, 5))
    model.transitions = nn.Parameter(torch.randn(5, 5))
    model.transitions.data[:, 4] = -10_000
    optimizer = SGD(model.parameters(), 0.05, weight_decay=1e-4)
    with Monitor(directory, model, optimizer, distribution_interval=50) as monitor:
        for step in range(200):
            tokens = text(8, 6)
            tags, scores = tokens % 4, model(tokens)
            paths = scores[:, 0]
            for score in scores.unbind(1)[1:]:
                paths = (paths[..., None] + model.transitions).logsumexp(1) + score
            moves = model.transitions[tags[:, :-1], tags[:, 1:]].sum()
            loss = (paths.logsumexp(1).sum() - scores.gather(2, tags[..., None]).sum() - moves) / 8
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, 3.0)


def layer_drop(directory):
    """A transformer that skips half of its blocks in each step, with a warm-up from zero."""
    model = Transformer(3, layer_drop=0.5)
    optimizer = AdamW(model.parameters(), 1e-2, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 30))
    with Monitor(directory, model, optimizer, distribution_interval=20, flight_recorder=20) as log:
        for step in range(150):
            loss = next_token_loss(model, text())
            descend(optimizer, loss)
            schedule.step()
            log.on_batch_end(step, {"loss": loss})
    below(loss, 1.5)


def small_gpt(directory):
    """Evaluates before it trains, accumulates under bfloat16 autocast, and lengthens its rows."""
    model = Transformer(1)
    matrices = [each for each in model.parameters() if each.ndim > 1]
    others = [each for each in model.parameters() if each.ndim == 1]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    optimizer = AdamW(groups, 1e-2, weight_decay=0.1, fused=True)
    with watch(directory, model, optimizer) as monitor:
        for step in range(121):
            if step % 40 == 0:
                with torch.no_grad():
                    held = next_token_loss(model.eval(), text(32))
                model.train()
                monitor.on_validation_end(monitor.step, {"loss": held})
            for _ in range(2):
                with torch.autocast("cpu", torch.bfloat16):
                    loss = next_token_loss(model, text(4, 8 if step < 60 else 16)) / 2
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    below(held, 1.6)


def word2vec(directory):
    """Sparse embeddings with SparseAdam. The context table starts at zero."""
    model = nn.ModuleList(nn.Embedding(2000, 16, sparse=True) for _ in range(2))
    words, contexts = model
    nn.init.uniform_(words.weight, -0.03, 0.03)
    nn.init.zeros_(contexts.weight)
    optimizer = SparseAdam(list(model.parameters()), 2e-2)
    with Monitor(directory, model, optimizer, distribution_interval=50) as monitor:
        for step in range(250):
            word, context = text(32, 2).T
            candidates = torch.cat([context[:, None], torch.randint(2000, (32, 4))], 1)
            scores = (contexts(candidates) * words(word)[:, None]).sum(2)
            loss = -(F.logsigmoid(scores[:, 0]) + F.logsigmoid(-scores[:, 1:]).sum(1)).mean()
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, 1.0)


def prompt_tuning(directory):
    """Only a prompt trains. The frozen network runs in eval mode, under checkpointing."""
    network = mlp(24, 64, 1, activation=nn.GELU, dropout=0.1).eval().requires_grad_(False)
    model, wanted = nn.ModuleDict({"network": network}), 2 * torch.randn(8).expand(16, 8)
    model.prompt = nn.Parameter(torch.zeros(1, 8))
    optimizer, losses = AdamW([model.prompt], 0.1), []
    with Monitor(directory, model, optimizer, distribution_interval=50) as monitor:
        for step in range(200):
            x = torch.randn(16, 16)
            prompted = torch.cat([model.prompt.expand(16, 8), x], 1)
            output = checkpoint(network, prompted, use_reentrant=True)
            loss = F.mse_loss(output, network(torch.cat([wanted, x], 1)))
            descend(optimizer, loss)
            losses.append(loss.item())
            monitor.on_batch_end(step, {"loss": loss})
    above(losses[0] / losses[-1], 5)


PROGRAMS = [
    truncated_backpropagation,
    seq2seq,
    ctc,
    crf,
    layer_drop,
    small_gpt,
    word2vec,
    prompt_tuning,
]
