"""One processing element, and the rounding of an accumulator to 16 bits."""

from amaranth import Cat, Const, Module, Mux, Shape, Signal, signed
from amaranth.lib import memory, wiring
from amaranth.lib.wiring import In, Out

from fewfire.hardware._config import DATA_BITS, DATA_MAX, DATA_MIN, SHIFT_BITS, Config
from fewfire.hardware._rtl.layouts import VALUE, Layouts, Product


class Element(wiring.Component):
    """A multiplier, an adder, and local memory for its own rows' accumulators and G.

    All elements get the same control signals, each from the pipeline stage that is named beside it.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._layouts = config, Layouts(config)
        super().__init__(
            {
                "product": In(Product),
                "advance": In(1),
                "weight": In(VALUE),  # load
                "gradient": In(VALUE),  # load
                "take": In(1),  # load
                "gradient_address": In(self._layouts.gradient_address),  # load
                "value": In(VALUE),  # multiply
                "next_slot": In(self._layouts.slot),  # multiply
                "slot": In(self._layouts.slot),  # add
                "clear": In(1),  # add
                "add": In(1),  # add
                "total": Out(self._layouts.accumulator),  # round
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.gradients = gradients = memory.Memory(
            shape=VALUE, depth=self._config.gradient_words, init=[]
        )
        m.submodules.accumulators = accumulators = memory.Memory(
            shape=self._layouts.accumulator, depth=self._layouts.slots, init=[]
        )
        # Transparent reads let a beat use the G that it brings, and the sum of the beat just before it.
        store_gradient, store_sum = gradients.write_port(), accumulators.write_port()
        gradient = gradients.read_port(transparent_for=[store_gradient])
        partial = accumulators.read_port(transparent_for=[store_sum])
        m.d.comb += [
            store_gradient.addr.eq(self.gradient_address),
            store_gradient.data.eq(self.gradient),
            store_gradient.en.eq(self.take),
            gradient.addr.eq(self.gradient_address),
            gradient.en.eq(self.advance),
            partial.addr.eq(self.next_slot),
            partial.en.eq(self.advance),
        ]

        weight = Signal(VALUE, reset_less=True)
        term = Signal(signed(2 * DATA_BITS), reset_less=True)
        total = Signal(self._layouts.accumulator, reset_less=True)
        a = Mux(self.product == Product.WEIGHT_GRADIENT, gradient.data, weight)
        b = Mux(self.product == Product.BACKWARD, gradient.data, self.value)
        m.d.comb += [
            store_sum.addr.eq(self.slot),
            store_sum.data.eq(Mux(self.clear, 0, partial.data) + term),
            store_sum.en.eq(self.add & self.advance),
            self.total.eq(total),
        ]
        with m.If(self.advance):
            m.d.sync += [weight.eq(self.weight), term.eq(a * b), total.eq(store_sum.data)]
        return m


class Narrower(wiring.Component):
    """`wide / 2^shift`, rounded to nearest with ties up, then saturated."""

    def __init__(self, accumulator: Shape) -> None:
        super().__init__(
            {"wide": In(accumulator), "shift": In(SHIFT_BITS), "narrow": Out(VALUE), "clipped": Out(1)}
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        halves = Cat(Const(0, 1), self.wide).as_signed() >> self.shift
        # Only the low bits go through the adder: the high ones matter only as copies of the sign.
        high, low = halves[DATA_BITS + 1 :], halves[: DATA_BITS + 2].as_signed()
        rounded = (low + 1)[1:]
        fits = (high.all() | ~high.any()) & (rounded[DATA_BITS - 1 :].all() | ~rounded[DATA_BITS - 1 :].any())
        m.d.comb += [
            self.clipped.eq(~fits),
            self.narrow.eq(Mux(fits, rounded[:DATA_BITS], Mux(self.wide[-1], DATA_MIN, DATA_MAX))),
        ]
        return m
