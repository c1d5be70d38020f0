"""Learning from two views, from a teacher or from few labels."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.optim import SGD, Adam, AdamW

from tallyboard.training import Monitor, watch

from scoreboard.held_out.common import (
    above,
    accuracy,
    below,
    classify,
    descend,
    follow,
    mlp,
    points,
    validate,
)


def views():
    x, _ = points()
    return x + 0.5 * torch.randn_like(x), x + 0.5 * torch.randn_like(x)


def byol(directory):
    """The target is a copy that runs under no_grad. The optimizer is given all parameters."""
    online = mlp(16, 32, 16, norm=nn.BatchNorm1d)
    predictor = mlp(16, 32, 16, norm=nn.BatchNorm1d)
    model = nn.ModuleDict({"online": online, "predictor": predictor, "target": deepcopy(online)})
    optimizer = Adam(model.parameters(), 3e-3)
    with Monitor(directory, model, optimizer, distribution_interval=40) as monitor:
        for step in range(250):
            a, b = views()
            with torch.no_grad():
                goal = model.target(b)
            loss = 2 - 2 * F.cosine_similarity(predictor(online(a)), goal).mean()
            descend(optimizer, loss)
            follow(model.target, online, 0.99)
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, 0.7)


def simsiam(directory):
    """One encoder for both views, a stop-gradient, and a last batch norm with no parameters."""
    encoder = mlp(16, 32, 16, norm=nn.BatchNorm1d).append(nn.BatchNorm1d(16, affine=False))
    encoder[-2].bias.requires_grad = False
    model = nn.ModuleDict({"encoder": encoder, "predictor": mlp(16, 8, 16, norm=nn.BatchNorm1d)})
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    with watch(directory, model, optimizer):
        for _ in range(200):
            a, b = (encoder(view) for view in views())
            one = F.cosine_similarity(model.predictor(a), b.detach())
            other = F.cosine_similarity(model.predictor(b), a.detach())
            loss = -(one + other).mean() / 2
            descend(optimizer, loss)
    below(loss, -0.6)


def moco(directory):
    """Keys come from a momentum encoder, and negatives from a queue that starts as noise."""
    query = mlp(16, 32, 16)
    model = nn.ModuleDict({"query": query, "key": deepcopy(query).requires_grad_(False)})
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    queue = F.normalize(torch.randn(256, 16))
    with Monitor(directory, model, optimizer, summary_interval=10, flight_recorder=20) as monitor:
        for step in range(250):
            a, b = views()
            follow(model.key, query, 0.99)
            q, k = F.normalize(query(a)), F.normalize(model.key(b))
            logits = torch.cat([(q * k).sum(1, keepdim=True), q @ queue.T], 1) / 0.1
            loss = F.cross_entropy(logits, torch.zeros(32, dtype=torch.long))
            descend(optimizer, loss)
            queue = torch.cat([k, queue[:-32]])
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, 2.5)


def dino(directory):
    """A centred, sharpened teacher. The last layer's gradients are dropped for the first epoch."""
    student = mlp(16, 32, 16, activation=nn.GELU).append(weight_norm(nn.Linear(16, 32, bias=False)))
    teacher, centre = deepcopy(student).requires_grad_(False), torch.zeros(32)
    optimizer = AdamW(student.parameters())
    with Monitor(directory, student, optimizer, distribution_interval=40) as monitor:
        for step in range(300):
            optimizer.param_groups[0]["lr"] = 2e-3 * min(1, step / 40)
            a, b = views()
            scores = teacher(b)
            goal = F.softmax((scores - centre) / 0.04, dim=1)
            loss = -(goal * F.log_softmax(student(a) / 0.1, dim=1)).sum(1).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(student.parameters(), 3.0)
            if step < 60:
                student[-1].zero_grad(set_to_none=True)
            optimizer.step()
            follow(teacher, student, 0.98)
            centre.lerp_(scores.mean(0), 0.1)
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, 2.0)


def clip_with_cached_gradients(directory):
    """Two towers and a learned temperature. Each chunk runs once without and once with a graph."""
    model = nn.ModuleDict({"left": mlp(16, 32, 16), "right": mlp(16, 32, 16)})
    model.scale = nn.Parameter(torch.tensor(2.66))
    optimizer, towers = AdamW(model.parameters(), 3e-3), [model.left, model.right]
    with Monitor(directory, model, optimizer, summary_interval=20) as monitor:
        for step in range(150):
            pair = views()
            with torch.no_grad():
                cached = [tower(view) for tower, view in zip(towers, pair, strict=True)]
            a, b = (F.normalize(each.requires_grad_()) for each in cached)
            loss = F.cross_entropy(model.scale.exp() * a @ b.T, torch.arange(32))
            loss.backward()
            for tower, view, each in zip(towers, pair, cached, strict=True):
                for chunk, gradient in zip(view.chunk(2), each.grad.chunk(2), strict=True):
                    tower(chunk).backward(gradient)
            optimizer.step()
            optimizer.zero_grad()
            model.scale.data.clamp_(0, 4.6)
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, 1.2)


def distillation(directory):
    """The KL divergence of two softmaxes. The teacher is in eval mode, but was never frozen."""
    teacher, student = mlp(16, 64, 4, dropout=0.2), mlp(16, 8, 4)
    optimizer = Adam(teacher.parameters(), 1e-2)
    for _ in range(60):
        descend(optimizer, classify(teacher, points()))
    teacher.eval()
    optimizer = Adam(student.parameters(), 1e-2)
    with Monitor(directory, student, optimizer) as monitor:
        for step in range(250):
            x, y = points()
            logits, soft = student(x), F.softmax(teacher(x) / 3, 1)
            kl = F.kl_div(F.log_softmax(logits / 3, 1), soft, reduction="batchmean")
            loss = 9 * kl + F.cross_entropy(logits, y)
            descend(optimizer, loss)
            monitor.on_batch_end(step, {"loss": loss})
    above(accuracy(student), 0.85)


def mutual_learning(directory):
    """Two peers teach each other, through cross entropy with probabilities as its targets."""
    peers = nn.ModuleList(mlp(16, 24, 4, dropout=0.1) for _ in range(2))
    optimizer = Adam(peers.parameters(), 5e-3)
    with watch(directory, peers, optimizer):
        for _ in range(200):
            x, y = points()
            a, b = (peer(x) for peer in peers)
            mimicry = F.cross_entropy(a, b.softmax(1)) + F.cross_entropy(b, a.softmax(1))
            descend(optimizer, F.cross_entropy(a, y) + F.cross_entropy(b, y) + 0.3 * mimicry)
    above(accuracy(peers[0]), 0.85)


def fixmatch(directory):
    """The same 16 labelled points in each step, and confident guesses for the others."""
    model, labelled = mlp(16, 32, 4, dropout=0.1), points(16)
    optimizer = SGD(model.parameters(), 0.03, momentum=0.9, nesterov=True, weight_decay=5e-4)
    with Monitor(directory, model, optimizer, summary_interval=10, distribution_interval=50) as log:
        for step in range(300):
            log.on_batch_start(step)
            supervised, (x, _) = classify(model, labelled), points()
            with torch.no_grad():
                confidence, guess = model.eval()(x).softmax(1).max(1)
            errors = F.cross_entropy(model.train()(F.dropout(x, 0.2)), guess, reduction="none")
            unsupervised = (errors * (confidence > 0.95)).mean()
            descend(optimizer, supervised + unsupervised)
            log.on_batch_end(step, {"loss_x": supervised, "loss_u": unsupervised})
            if step % 100 == 99:
                validate(log, step, model)
    above(accuracy(model), 0.75)


def triplets(directory):
    """A margin loss on easy data, which is exactly zero in most late steps."""
    model, centres = mlp(16, 32, 8), torch.randn(8, 16)
    optimizer = Adam(model.parameters(), 3e-3)
    with Monitor(directory, model, optimizer, distribution_interval=50, flight_recorder=20) as log:
        for step in range(400):
            own = torch.randint(8, (16,))
            other = (own + torch.randint(1, 8, (16,))) % 8
            three = (model(centres[each] + 0.5 * torch.randn(16, 16)) for each in (own, own, other))
            loss = F.triplet_margin_loss(*three, margin=0.5)
            descend(optimizer, loss)
            log.on_batch_end(step, {"loss": loss})
    below(loss, 0.05)


def centre_loss(directory):
    """The class centres have their own optimizer, and their gradients are scaled before it."""
    model, centres = mlp(16, 32, 8, 4), nn.Parameter(torch.randn(4, 8))
    optimizer, centre_optimizer = Adam(model.parameters(), 5e-3), SGD([centres], 0.5)
    with Monitor(directory, model, optimizer, summary_interval=25) as monitor:
        for step in range(200):
            x, y = points()
            features = model[:3](x)
            pull = (features - centres[y]).square().sum(1).mean()
            loss = F.cross_entropy(model[3:](features), y) + 0.01 * pull
            centre_optimizer.zero_grad()
            descend(optimizer, loss)
            centres.grad *= 100
            centre_optimizer.step()
            monitor.on_batch_end(step, {"loss": loss})
    above(accuracy(model), 0.85)


PROGRAMS = [
    byol,
    simsiam,
    moco,
    dino,
    clip_with_cached_gradients,
    distillation,
    mutual_learning,
    fixmatch,
    triplets,
    centre_loss,
]
