"""The array of processing elements and its pipeline."""

from collections.abc import Sequence

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from fewfire.hardware._config import Config
from fewfire.hardware._rtl.element import Element, Narrower
from fewfire.hardware._rtl.layouts import Layouts, Product


def _adder_tree(terms: Sequence[Value]) -> Value:
    half = len(terms) // 2
    return _adder_tree(terms[:half]) + _adder_tree(terms[half:]) if half else terms[0]


class ProcessingArray(wiring.Component):
    """Runs one beat a cycle through the stages load, multiply, add and round.

    In the backward product the elements' sums are joined into one dot product, which takes a stage more.
    All stages stand still while a result waits to be taken.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._layouts = config, Layouts(config)
        super().__init__(
            {
                "command": In(self._layouts.command),
                "fetched": In(stream.Signature(self._layouts.fetched)),
                "gradients": In(stream.Signature(self._layouts.word)),
                "results": Out(stream.Signature(self._layouts.result)),
                "errors": Out(stream.Signature(self._layouts.error)),
                "clipped": Out(1),  # a result is being saturated
                "done": Out(1),  # the command's last result is leaving
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        layouts = self._layouts
        backward = self.command.product == Product.BACKWARD

        advance = Signal()
        loading = self.fetched.payload.beat
        m.d.comb += [
            advance.eq(~(self.results.valid & ~self.results.ready | self.errors.valid & ~self.errors.ready)),
            self.fetched.ready.eq(advance & (~loading.take | self.gradients.valid)),
            self.gradients.ready.eq(advance & self.fetched.valid & loading.take),
        ]

        multiplying, adding, rounding, joined, leaving = (
            Signal(layouts.beat, name=name)
            for name in ("multiplying", "adding", "rounding", "joined", "leaving")
        )
        loaded, will_multiply, will_add = self.fetched.valid & self.fetched.ready, Signal(), Signal()
        with m.If(advance):
            m.d.sync += [will_multiply.eq(loaded), will_add.eq(will_multiply)]
            m.d.sync += [multiplying.eq(loading), adding.eq(multiplying), rounding.eq(adding)]
            m.d.sync += [
                multiplying.emit.eq(loaded & loading.emit),
                multiplying.final.eq(loaded & loading.final),
            ]
            with m.If(backward):
                m.d.sync += [joined.eq(rounding), leaving.eq(joined)]
            with m.Else():
                m.d.sync += leaving.eq(rounding)

        totals, narrowers = [], []
        for lane in range(self._config.lanes):
            m.submodules[f"element_{lane}"] = element = Element(self._config)
            m.submodules[f"narrower_{lane}"] = narrower = Narrower(layouts.accumulator)
            m.d.comb += [
                element.product.eq(self.command.product),
                element.advance.eq(advance),
                element.weight.eq(self.fetched.payload.weights[lane]),
                element.gradient.eq(self.gradients.payload[lane]),
                element.take.eq(self.gradients.valid & self.gradients.ready),
                element.gradient_address.eq(loading.gradient_address),
                element.value.eq(multiplying.value),
                element.next_slot.eq(multiplying.slot),
                element.slot.eq(adding.slot),
                element.clear.eq(adding.clear),
                element.add.eq(will_add),
                narrower.wide.eq(element.total),
                narrower.shift.eq(self.command.shift),
            ]
            totals.append(element.total)
            narrowers.append(narrower)

        dot = Signal(layouts.accumulator, reset_less=True)
        with m.If(backward):  # The dot product borrows the first lane's way out.
            m.d.comb += narrowers[0].wide.eq(dot)
            m.d.comb += self.clipped.eq(joined.emit & narrowers[0].clipped)
        with m.Else():
            m.d.comb += self.clipped.eq(rounding.emit & Cat(n.clipped for n in narrowers).any())
        word = Signal(layouts.word, reset_less=True)
        with m.If(advance):
            m.d.sync += [dot.eq(_adder_tree(totals)), word.eq(Cat(n.narrow for n in narrowers))]

        m.d.comb += [
            self.results.valid.eq(leaving.emit & ~backward),
            self.results.payload.offset.eq(leaving.offset),
            self.results.payload.word.eq(word),
            self.errors.valid.eq(leaving.emit & backward),
            self.errors.payload.index.eq(leaving.slot),
            self.errors.payload.value.eq(word[0]),
            self.done.eq(leaving.final & advance),
        ]
        return m
