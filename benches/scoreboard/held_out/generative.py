"""Generative models."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm
from torch.optim import Adam, AdamW, RMSprop

from tallyboard.training import Monitor, watch

from scoreboard.held_out.common import above, below, descend, follow, images, mlp, ring


def off_ring(samples):
    return (samples.norm(dim=1) - 2).abs().mean().item()


def wgan_gp(directory):
    """Three steps of the critic, with a gradient penalty, for each of the generator."""
    generator, critic = mlp(4, 32, 32, 2), mlp(2, 32, 32, 1, activation=nn.LeakyReLU)
    both = nn.ModuleDict({"generator": generator, "critic": critic})
    optimizers = [Adam(net.parameters(), 2e-3, betas=(0.0, 0.9)) for net in both.values()]
    with Monitor(directory, both, optimizers, summary_interval=10, distribution_interval=50) as log:
        for step in range(150):
            for _ in range(3):
                real, fake = ring(), generator(torch.randn(64, 4)).detach()
                mixed = real.lerp(fake, torch.rand(64, 1)).requires_grad_()
                (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
                penalty = (slope.norm(dim=1) - 1).square().mean()
                critic_loss = critic(fake).mean() - critic(real).mean() + 0.5 * penalty
                descend(optimizers[1], critic_loss)
            generator_loss = -critic(generator(torch.randn(64, 4))).mean()
            descend(optimizers[0], generator_loss)
            log.on_batch_end(step, {"loss_d": critic_loss, "loss_g": generator_loss, "gp": penalty})
    below(off_ring(generator(torch.randn(256, 4))), 0.9)


def wgan_with_clipped_weights(directory):
    """The critic's weights are clamped, and it is frozen while the generator steps."""
    generator, critic = mlp(4, 32, 2), mlp(2, 32, 32, 1)
    both = nn.ModuleDict({"generator": generator, "critic": critic})
    optimizers = [RMSprop(net.parameters(), 1e-3) for net in both.values()]
    with watch(directory, both, optimizers):
        for step in range(1200):
            critic.requires_grad_(True)
            fake = generator(torch.randn(64, 4))
            descend(optimizers[1], critic(fake.detach()).mean() - critic(ring()).mean())
            for parameter in critic.parameters():
                parameter.data.clamp_(-0.1, 0.1)
            if step % 5 == 4:
                critic.requires_grad_(False)
                descend(optimizers[0], -critic(generator(torch.randn(64, 4))).mean())
    below(off_ring(generator(torch.randn(256, 4))), 0.9)


def dcgan(directory):
    """Two backward passes for the discriminator, and samples from fixed noise in train mode."""
    generator = nn.Sequential(
        *[nn.ConvTranspose2d(8, 16, 4, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)],
        *[nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Tanh()],
    )
    judge = nn.Sequential(
        *[nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2, True)],
        *[nn.Conv2d(16, 1, 4), nn.Sigmoid(), nn.Flatten(0)],
    )
    both = nn.ModuleDict({"generator": generator, "judge": judge})
    optimizers = [Adam(net.parameters(), 2e-3, betas=(0.5, 0.999)) for net in both.values()]
    fixed, ones = torch.randn(64, 8, 1, 1), torch.ones(16)
    with watch(directory, both, optimizers, flight_recorder=20):
        for step in range(201):
            judge.zero_grad()
            F.binary_cross_entropy(judge(images()[0] * 2 - 1), ones).backward()
            fake = generator(torch.randn(16, 8, 1, 1))
            F.binary_cross_entropy(judge(fake.detach()), 1 - ones).backward()
            optimizers[1].step()
            generator.zero_grad()
            F.binary_cross_entropy(judge(fake), ones).backward()
            optimizers[0].step()
            if step % 50 == 0:
                with torch.no_grad():
                    samples = generator(fixed)
    below(torch.cdist(samples.flatten(1), images(64)[0].flatten(1) * 2 - 1).amin(1).mean(), 3.5)


def hinge_gan(directory):
    """A spectrally normalised critic. The Monitor is given only the generator's half."""
    generator, critic = mlp(4, 32, 32, 2), mlp(2, 32, 32, 1)
    for layer in critic[::2]:
        spectral_norm(layer)
    g_optimizer = Adam(generator.parameters(), 1e-3, betas=(0.0, 0.9))
    d_optimizer = Adam(critic.parameters(), 4e-3, betas=(0.0, 0.9))
    with Monitor(directory, generator, g_optimizer, distribution_interval=50) as monitor:
        for step in range(200):
            fake = generator(torch.randn(64, 4))
            g_loss = -critic(fake).mean()
            descend(g_optimizer, g_loss)
            d_loss = (1 - critic(ring())).relu().mean() + (1 + critic(fake.detach())).relu().mean()
            descend(d_optimizer, d_loss)
            monitor.on_batch_end(step, {"g_loss": g_loss, "d_loss": d_loss})
    below(off_ring(fake), 0.9)


def vae(directory):
    """The weight of the KL term rises from zero, again in each cycle."""
    model = nn.ModuleDict({"encoder": mlp(64, 32, 8), "decoder": mlp(4, 32, 64)})
    optimizer = Adam(model.parameters(), 5e-3)
    with Monitor(directory, model, optimizer, summary_interval=10, distribution_interval=50) as log:
        for step in range(400):
            x = images(32)[0].flatten(1)
            mean, log_variance = model.encoder(x).chunk(2, 1)
            output = model.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
            error = F.binary_cross_entropy(output.sigmoid(), x, reduction="sum") / 32
            kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 64
            beta = 0.2 * min(1.0, step % 200 / 100)
            loss = error + beta * kl
            descend(optimizer, loss)
            log.on_batch_end(step, {"loss": loss, "error": error, "kl": kl, "beta": beta})
    below(F.mse_loss(output.sigmoid(), x), 0.02)


def vq_vae(directory):
    """The codebook is an embedding that follows moving averages, and gets no gradient."""
    parts = {"encoder": mlp(64, 32, 8), "codes": nn.Embedding(16, 8), "decoder": mlp(8, 32, 64)}
    model = nn.ModuleDict(parts)
    model.codes.weight.data.mul_(0.1)
    sizes, sums = torch.ones(16), model.codes.weight.detach().clone()
    optimizer = Adam(model.parameters(), 3e-3)
    with Monitor(directory, model, optimizer, distribution_interval=50) as monitor:
        for step in range(300):
            x = images(32)[0].flatten(1)
            z = model.encoder(x)
            nearest = torch.cdist(z, model.codes.weight).argmin(1)
            quantized, chosen = model.codes(nearest), F.one_hot(nearest, 16).float()
            sizes.lerp_(chosen.sum(0), 0.05)
            sums.lerp_(chosen.T @ z.detach(), 0.05)
            model.codes.weight.data.copy_(sums / (sizes[:, None] + 1e-5))
            error = F.mse_loss(model.decoder(z + (quantized - z).detach()), x)
            commitment = F.mse_loss(z, quantized.detach())
            descend(optimizer, error + 0.25 * commitment)
            monitor.on_batch_end(step, {"loss": error, "commitment_loss": commitment})
    below(error, 0.04)


def diffusion(directory):
    """Predicts noise, with a last layer that starts at zero and an averaged copy in the model."""
    net = mlp(3, 64, 64, 2, activation=nn.SiLU)
    nn.init.zeros_(net[-1].weight)
    model = nn.ModuleDict({"net": net, "average": deepcopy(net).requires_grad_(False).eval()})
    optimizer = AdamW(net.parameters(), 5e-3)
    kept = (1 - torch.linspace(1e-4, 0.1, 100)).cumprod(0)

    def error_of(denoiser, count):
        time, noise = torch.randint(100, (count, 1)), torch.randn(count, 2)
        noisy = kept[time].sqrt() * ring(count) + (1 - kept[time]).sqrt() * noise
        return F.mse_loss(denoiser(torch.cat([noisy, time / 100], 1)), noise)

    with Monitor(directory, model, optimizer, distribution_interval=50, flight_recorder=30) as log:
        for step in range(300):
            loss = error_of(net, 32)
            descend(optimizer, loss)
            follow(model.average, net, 0.95)
            log.on_batch_end(step, {"loss": loss})
            if step % 100 == 99:
                log.on_batch_start(step, train=False)
                with torch.no_grad():
                    error = error_of(model.average, 512)
                log.on_batch_end(step, {"loss": error}, train=False)
    below(error, 0.7)


def normalizing_flow(directory):
    """Affine couplings, whose loss passes through zero and goes on falling."""
    couplings = nn.ModuleList(mlp(1, 24, 2, activation=nn.Tanh) for _ in range(4))
    optimizer = Adam(couplings.parameters(), 5e-3)
    with Monitor(directory, couplings, optimizer, summary_interval=5, flight_recorder=20) as log:
        for step in range(250):
            a = torch.randn(64, 1)
            b, log_determinant = a.sin() + 0.05 * torch.randn(64, 1), 0
            for coupling in couplings:
                scale, shift = coupling(a).chunk(2, 1)
                a, b = b * (2 * scale.tanh()).exp() + shift, a
                log_determinant = log_determinant + 2 * scale.tanh()
            loss = ((a.square() + b.square()) / 2 - log_determinant).mean()
            descend(optimizer, loss)
            log.on_batch_end(step, {"loss": loss})
    below(loss, -0.5)


def energy_model(directory):
    """Negative samples come from Langevin steps, taken with the model frozen and in eval mode."""
    model = mlp(2, 32, 32, 1, activation=nn.SiLU)
    optimizer = Adam(model.parameters(), 1e-2)
    with watch(directory, model, optimizer):
        for _ in range(400):
            model.eval().requires_grad_(False)
            fake = torch.rand(64, 2) * 6 - 3
            for _ in range(4):
                model(fake.requires_grad_()).sum().backward()
                fake = (fake - 0.05 * fake.grad + 0.05 * torch.randn(64, 2)).detach()
            model.train().requires_grad_(True)
            low, high = model(ring()), model(fake)
            descend(optimizer, (low - high + 0.1 * (low.square() + high.square())).mean())
    above(model(torch.rand(256, 2) * 6 - 3).mean() - low.mean(), 0.5)


def sparse_autoencoder(directory):
    """Keeps the largest four of 128 features, and the decoder's columns at unit length."""
    model = nn.ModuleDict({"encoder": nn.Linear(16, 128), "decoder": nn.Linear(128, 16)})
    optimizer, atoms = Adam(model.parameters(), 5e-3), F.normalize(torch.randn(24, 16))
    with Monitor(directory, model, optimizer, distribution_interval=25) as monitor:
        for step in range(300):
            x = (torch.rand(64, 24) < 0.08).float() @ atoms
            scores = model.encoder(x - model.decoder.bias).relu()
            top = scores.topk(4)
            features = torch.zeros_like(scores).scatter(1, top.indices, top.values)
            loss = F.mse_loss(model.decoder(features), x)
            optimizer.zero_grad()
            loss.backward()
            columns = model.decoder.weight
            columns.grad -= (columns.grad * columns.data).sum(0) * columns.data
            optimizer.step()
            columns.data = F.normalize(columns.data, dim=0)
            monitor.on_batch_end(step, {"loss": loss})
    below(loss, x.var() / 3)


PROGRAMS = [
    wgan_gp,
    wgan_with_clipped_weights,
    dcgan,
    hinge_gan,
    vae,
    vq_vae,
    diffusion,
    normalizing_flow,
    energy_model,
    sparse_autoencoder,
]
