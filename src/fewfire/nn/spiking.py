"""The built-in spiking layers. I is the input current plus the recurrent one; sg stops the gradient.

Each takes the options of `Layer`. A constant is a number, or one value for each channel or neuron. `learn`
names those to train (True for all), which then stay in range; a number becomes one for each channel. Without
a convolution, every neuron is a channel.

A decay may be given as a time constant in steps, and is then learned as one: `tau` for beta = exp(-1 / tau),
`tau_i` for alpha and `tau_a` for rho. A pair (low, high) is drawn uniformly, and learned within that range.
"""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from fewfire.cells import Cell, spiking
from fewfire.connections import Connection
from fewfire.nn.constants import (
    POSITIVE,
    TIME,
    Constant,
    Default,
    Learned,
    Range,
    check_range,
    decay_or_time,
    drawn,
    resolve,
    with_decays,
)
from fewfire.nn.layer import Layer, shape_of
from fewfire.surrogate import Boxcar, Surrogate

DEFAULT_SURROGATE = Boxcar()
DEFAULT_BETA, _DEFAULT_ALPHA, _DEFAULT_RHO = Default(0.9), Default(0.8), Default(0.97)

Learn = bool | Collection[str]
Time = Constant | Learned | Range | None


class Options(TypedDict, total=False):
    recurrent: bool | Connection
    bias: bool
    norm: str | None
    dropout: float
    cap: int | None
    track_activity: bool
    bidirectional: bool


def _channels(in_features: int | Connection | None, out_features: int, options: Options) -> int:
    return shape_of(in_features, out_features, options.get("recurrent"))[0]


def _noise_gain(decay: Constant) -> Tensor:
    """The deviation of x = decay x + noise, for noise of deviation 1; bounded for decays near 1."""
    return (1 - torch.as_tensor(decay).clamp(max=0.99) ** 2).rsqrt()


class Firing(Layer):
    """The checks that all layers with a threshold share."""

    _decays = MappingProxyType({"tau": "beta", "tau_i": "alpha", "tau_a": "rho"})

    def __init__(
        self,
        cell: Cell,
        in_features: int | Connection | None,
        out_features: int,
        options: Mapping[str, Any],
        learn: Learn,
        ranged: dict[str, tuple[Any, Range]],
        **settings: Any,
    ) -> None:
        who = type(self).__name__
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{who} got an unexpected keyword argument {unknown.pop()!r}")
        if not isinstance(settings["surrogate"], Surrogate):
            raise TypeError(f"{who} expected a surrogate such as Boxcar(), got {settings['surrogate']!r}")
        if settings.get("reset", "zero") not in ("subtract", "zero"):
            raise ValueError(f"{who} expected reset to be 'subtract' or 'zero', got {settings['reset']!r}")
        if (norm := options.get("norm")) not in (None, "batch"):
            raise ValueError(f"{who} expected norm to be 'batch' or None, got {norm!r}")
        options = {name: value for name, value in options.items() if name != "norm" or norm}
        constants = resolve(shape_of(in_features, out_features, options.get("recurrent")), learn, **ranged)
        super().__init__(cell, in_features, out_features, **options, **constants, **settings)
        for direction in (self, self.reverse) if self.bidirectional else (self,):
            direction._quiet_cell = cell

    def _firing_current(self, constants: Mapping[str, Any]) -> Tensor | float:
        threshold = torch.as_tensor(constants["threshold"])
        return 0.8 * threshold.where(threshold > 0, 1) / self._potential_gain(constants)

    def _potential_gain(self, constants: Mapping[str, Any]) -> Tensor:
        return _noise_gain(constants["beta"])


class LIF(Firing):
    """A layer of leaky integrate-and-fire neurons.

    With the current I, and with sg stopping the gradient, a step is::

        u = beta u + I - threshold sg(s)      with reset="subtract"
        u = beta u (1 - sg(s)) + I            with reset="zero"
        s = [u > threshold]

    It is called as a `Layer` is. It turns `[T, B, in_features]` into `Events` of `[T, B, out_features]`, and
    its state is `u`. Weights are `[in, out]`, so torch's initialisers need the transpose, as in
    `kaiming_normal_(layer.input_weight.T)`.

    A constant is a number, a tensor or array with a value for each neuron or channel, or a `Learned`. A time
    constant may also be a pair `(low, high)`, which is drawn for each neuron and bounds its learning.

    Args:
        in_features: The width of the input, or one of `fewfire.connections`, or None to take currents.
        out_features: The number of neurons, or with a convolution the number of channels.
        beta: The decay of the potential in one step, from 0 to 1.
        tau: The same as a time constant in steps, with `beta = exp(-1 / tau)`.
        threshold: The potential above which a neuron fires.
        reset: "subtract" takes the threshold off the potential after a spike, and "zero" sets it to 0.
        surrogate: The slope that stands in for that of a spike, from `fewfire.surrogate`.
        learn: The names of the constants to train, with a value for each neuron or channel, or True for all.
            They then stay in range.
        **options: `recurrent`, `bias`, `norm`, `dropout`, `cap`, `track_activity` and `bidirectional`, as in
            `Layer`.

    Example:
        >>> layer = ff.nn.LIF(8, 16, tau=10, recurrent=True)
        >>> spikes, state = layer(torch.rand(5, 2, 8) < 0.2)
        >>> spikes.shape, state["u"].shape
        (torch.Size([5, 2, 16]), torch.Size([2, 16]))
    """

    def __init__(
        self,
        in_features: int | Connection | None,
        out_features: int,
        *,
        beta: Constant | Learned = DEFAULT_BETA,
        tau: Time = None,
        threshold: Constant | Learned = 1.0,
        reset: str = "subtract",
        surrogate: Surrogate = DEFAULT_SURROGATE,
        learn: Learn = False,
        **options: Unpack[Options],
    ) -> None:
        channels = _channels(in_features, out_features, options)
        ranged = {**decay_or_time(channels, beta=beta, tau=tau), "threshold": (threshold, POSITIVE)}
        super().__init__(
            spiking.LIF, in_features, out_features, options, learn, ranged, reset=reset, surrogate=surrogate
        )


class CubaLIF(Firing):
    """A layer of `LIF` neurons that are driven by a decaying synaptic current, `i = alpha i + I`.

    It turns `[T, B, in_features]` into `Events` of `[T, B, out_features]`, and its state is `u` and `i`.
    Constants take the forms that `LIF` lists.

    Args:
        in_features: The width of the input, or one of `fewfire.connections`, or None to take currents.
        out_features: The number of neurons, or with a convolution the number of channels.
        alpha: The decay of the synaptic current in one step, from 0 to 1.
        tau_i: The same as a time constant in steps, with `alpha = exp(-1 / tau_i)`.
        beta: The decay of the potential in one step, from 0 to 1.
        tau: The same as a time constant in steps, with `beta = exp(-1 / tau)`.
        threshold: The potential above which a neuron fires.
        reset: "subtract" takes the threshold off the potential after a spike, and "zero" sets it to 0.
        surrogate: The slope that stands in for that of a spike, from `fewfire.surrogate`.
        learn: The names of the constants to train, with a value for each neuron or channel, or True for all.
            They then stay in range.
        **options: `recurrent`, `bias`, `norm`, `dropout`, `cap`, `track_activity` and `bidirectional`, as in
            `Layer`.

    Example:
        >>> spikes, state = ff.nn.CubaLIF(8, 16, tau_i=5, tau=20)(torch.rand(5, 2, 8) < 0.2)
        >>> sorted(state)
        ['i', 'u']
    """

    def __init__(
        self,
        in_features: int | Connection | None,
        out_features: int,
        *,
        alpha: Constant | Learned = _DEFAULT_ALPHA,
        tau_i: Time = None,
        beta: Constant | Learned = DEFAULT_BETA,
        tau: Time = None,
        threshold: Constant | Learned = 1.0,
        reset: str = "subtract",
        surrogate: Surrogate = DEFAULT_SURROGATE,
        learn: Learn = False,
        **options: Unpack[Options],
    ) -> None:
        channels = _channels(in_features, out_features, options)
        ranged = {
            **decay_or_time(channels, alpha=alpha, tau_i=tau_i),
            **decay_or_time(channels, beta=beta, tau=tau),
            "threshold": (threshold, POSITIVE),
        }
        super().__init__(
            spiking.CUBA_LIF,
            in_features,
            out_features,
            options,
            learn,
            ranged,
            reset=reset,
            surrogate=surrogate,
        )

    def _potential_gain(self, constants: Mapping[str, Any]) -> Tensor:
        both = torch.as_tensor(constants["alpha"] * constants["beta"]).clamp(max=0.98)
        gains = _noise_gain(constants["alpha"]) * _noise_gain(constants["beta"])
        # Smooth potentials cross the threshold less often, so they need wider swings.
        return gains * ((1 + both) / (1 - both)) ** 0.25


class ALIF(Firing):
    """A layer of `LIF` neurons whose threshold rises with each spike.

    The threshold is `threshold + kappa a`, where `a = rho a + s`. The layer turns `[T, B, in_features]` into
    `Events` of `[T, B, out_features]`, and its state is `u`, `a` and `s`. Constants take the forms that `LIF`
    lists.

    Args:
        in_features: The width of the input, or one of `fewfire.connections`, or None to take currents.
        out_features: The number of neurons, or with a convolution the number of channels.
        beta: The decay of the potential in one step, from 0 to 1.
        tau: The same as a time constant in steps, with `beta = exp(-1 / tau)`.
        rho: The decay of the adaptation in one step, from 0 to 1.
        tau_a: The same as a time constant in steps, with `rho = exp(-1 / tau_a)`.
        kappa: How far one spike raises the threshold.
        threshold: The threshold of a neuron at rest.
        reset: "subtract" takes the threshold off the potential after a spike, and "zero" sets it to 0.
        surrogate: The slope that stands in for that of a spike, from `fewfire.surrogate`.
        learn: The names of the constants to train, with a value for each neuron or channel, or True for all.
            They then stay in range.
        **options: `recurrent`, `bias`, `norm`, `dropout`, `cap`, `track_activity` and `bidirectional`, as in
            `Layer`.

    Example:
        >>> spikes, state = ff.nn.ALIF(8, 16, tau_a=(20, 200), learn="tau_a")(torch.rand(5, 2, 8) < 0.2)
        >>> sorted(state)
        ['a', 's', 'u']
    """

    def __init__(
        self,
        in_features: int | Connection | None,
        out_features: int,
        *,
        beta: Constant | Learned = DEFAULT_BETA,
        tau: Time = None,
        rho: Constant | Learned = _DEFAULT_RHO,
        tau_a: Time = None,
        kappa: Constant | Learned = 0.2,
        threshold: Constant | Learned = 1.0,
        reset: str = "subtract",
        surrogate: Surrogate = DEFAULT_SURROGATE,
        learn: Learn = False,
        **options: Unpack[Options],
    ) -> None:
        channels = _channels(in_features, out_features, options)
        ranged = {
            **decay_or_time(channels, beta=beta, tau=tau),
            **decay_or_time(channels, rho=rho, tau_a=tau_a),
            "kappa": (kappa, POSITIVE),
            "threshold": (threshold, POSITIVE),
        }
        super().__init__(
            spiking.ALIF, in_features, out_features, options, learn, ranged, reset=reset, surrogate=surrogate
        )


class AdLIF(Firing):
    """A layer of adaptive LIF neurons in the symplectic form, which can resonate.

    With `alpha = exp(-1 / tau_u)` and `beta = exp(-1 / tau_w)`, a step is::

        h = alpha u + (1 - alpha) (I - w)
        s = [h > threshold]
        u = h (1 - sg(s))
        w = beta w + (1 - beta) q (a u + b s)

    It turns `[T, B, in_features]` into `Events` of `[T, B, out_features]`, and its state is `u` and `w`. A
    constant that is given as `(low, high)` is drawn uniformly for each neuron and, if it is learned, stays in
    that range.

    Args:
        in_features: The width of the input, or one of `fewfire.connections`, or None to take currents.
        out_features: The number of neurons, or with a convolution the number of channels.
        tau_u: The time constant of the potential, in steps.
        tau_w: The time constant of the adaptation current, in steps.
        a: How strongly the potential drives the adaptation.
        b: How strongly a spike drives it.
        q: A fixed scale of both.
        threshold: The potential above which a neuron fires.
        surrogate: The slope that stands in for that of a spike, from `fewfire.surrogate`.
        learn: The names of the constants to train, or True for all but `q`.
        **options: `recurrent`, `bias`, `norm`, `dropout`, `cap`, `track_activity` and `bidirectional`, as in
            `Layer`.

    Example:
        >>> spikes, state = ff.nn.AdLIF(8, 16, tau_w=(30, 120))(torch.rand(5, 2, 8) < 0.2)
        >>> sorted(state)
        ['u', 'w']
    """

    def __init__(
        self,
        in_features: int | Connection | None,
        out_features: int,
        *,
        tau_u: Constant | Learned | Range = (5.0, 25.0),
        tau_w: Constant | Learned | Range = (60.0, 300.0),
        a: Constant | Learned | Range = (0.0, 1.0),
        b: Constant | Learned | Range = (0.0, 2.0),
        q: float = 120.0,
        threshold: Constant | Learned = 1.0,
        surrogate: Surrogate = DEFAULT_SURROGATE,
        learn: Learn = ("tau_u", "tau_w", "a", "b"),
        **options: Unpack[Options],
    ) -> None:
        check_range("q", q, POSITIVE)
        channels = _channels(in_features, out_features, options)
        ranged = {
            name: drawn(name, value, TIME if name.startswith("tau") else POSITIVE, channels)
            for name, value in {
                "tau_u": tau_u,
                "tau_w": tau_w,
                "a": a,
                "b": b,
                "threshold": threshold,
            }.items()
        }
        super().__init__(
            spiking.AD_LIF, in_features, out_features, options, learn, ranged, q=q, surrogate=surrogate
        )

    def constants(self) -> dict[str, Any]:
        return with_decays(super().constants(), {"tau_u": "alpha", "tau_w": "beta"})

    def _potential_gain(self, constants: Mapping[str, Any]) -> Tensor:
        return 0.8 * (1 - constants["alpha"]) * _noise_gain(constants["alpha"])
