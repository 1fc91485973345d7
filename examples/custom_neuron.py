"""A neuron of your own on the fast path: resonate-and-fire, which prefers input at its own frequency."""

import torch

import fewfire as ff
from fewfire.cells import Cell, Step, fire


def resonate(state, currents, p):
    # The state is the complex number u + iv, which turns by omega and shrinks a little with each step.
    cos, sin = p.decay * p.omega.cos(), p.decay * p.omega.sin()
    u = cos * state.u - sin * state.v + currents.total()
    v = sin * state.u + cos * state.v
    spike = fire(u - p.threshold, p.surrogate)
    return Step({"u": u - p.threshold * spike.value.detach(), "v": v}, spike)


def resonators(inputs, neurons):
    return ff.nn.Layer(
        Cell(resonate, state=("u", "v")),
        inputs,
        neurons,
        decay=0.95,
        threshold=1.0,
        omega=ff.nn.Learned(torch.linspace(0.1, 1.2, neurons), low=0.05, high=1.5),
        surrogate=ff.surrogate.Boxcar(),
    )


def rhythms(batch):
    """Spike trains with one mean rate, which swell with one of three periods."""
    labels = torch.randint(3, (batch,))
    phase = torch.arange(100)[:, None] / torch.tensor([6.0, 12.0, 24.0])[labels] + torch.rand(batch)
    rate = 0.05 * (1 + torch.sin(2 * torch.pi * phase))
    return ff.Events.from_dense(torch.rand(100, batch, 40) < rate[..., None]), labels


def main():
    torch.manual_seed(0)
    model = ff.nn.Sequential(resonators(40, 64), ff.nn.Readout(64, 3))
    ff.nn.calibrate(model, rhythms(32)[0], rate=0.05)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(150):
        x, labels = rhythms(32)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x)[0], labels).backward()
        optimizer.step()

    x, labels = rhythms(300)
    with torch.no_grad(), ff.profile(model) as profile:
        accuracy = (model(x)[0].argmax(1) == labels).float().mean().item()
    print(f"accuracy {accuracy:.1%} on the {profile.layers['0'].backend} backend")
    return accuracy


if __name__ == "__main__":
    main()
