"""The loop nests of the three products."""

from amaranth import Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from fewfire.hardware._config import Config
from fewfire.hardware._rtl.layouts import Layouts, Product


class Sequencer(wiring.Component):
    """Turns list entries into beats, one a cycle. A column that is not listed never becomes a beat.

    forward            for entry:  for block:  M[block] += W[column, block] * value
    backward           for entry:  for block:  e[column] += W[column, block] . G[step, block]
    weight gradient    for block:  for entry:  dW[column, block] += G[step, block] * value
    """

    def __init__(self, config: Config) -> None:
        self._layouts = Layouts(config)
        super().__init__(
            {
                "start": In(1),
                "command": In(self._layouts.command),
                "entries": In(stream.Signature(self._layouts.entry)),
                "beats": Out(stream.Signature(self._layouts.beat)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        entry, beat, blocks = self.entries.payload, self.beats.payload, self.command.blocks
        stored = entry.stored

        block = Signal(self._layouts.blocks)
        last_block = block == blocks - 1
        blocks_outermost = self.command.product == Product.WEIGHT_GRADIENT
        room = ~self.beats.valid | self.beats.ready
        m.d.comb += self.entries.ready.eq(room & (blocks_outermost | last_block))

        # G is stored in the order of the backward walk, which enters a step at its `last` entry.
        first_entry = Signal()
        previous_step = Signal(self._layouts.gradient_address)
        step = Mux(first_entry, 0, Mux(stored.last, previous_step + blocks, previous_step))

        with m.If(room):
            m.d.sync += self.beats.valid.eq(self.entries.valid)
        with m.If(room & self.entries.valid):
            with m.If(~blocks_outermost | entry.final):
                m.d.sync += block.eq(Mux(last_block, 0, block + 1))
            with m.If(self.entries.ready):
                m.d.sync += [first_entry.eq(entry.final), previous_step.eq(step)]
            m.d.sync += [
                beat.value.eq(stored.value),
                beat.slot.eq(stored.index),
                beat.offset.eq(stored.index * blocks + block),
                beat.gradient_address.eq(step + block),
                beat.read.eq(~stored.blank & ~blocks_outermost),
                beat.take.eq(0),
                beat.final.eq(entry.final & last_block),
            ]
            with m.Switch(self.command.product):
                with m.Case(Product.FORWARD):
                    m.d.sync += [beat.slot.eq(block), beat.clear.eq(first_entry), beat.emit.eq(stored.last)]
                with m.Case(Product.BACKWARD):
                    m.d.sync += [
                        beat.take.eq(stored.last),
                        beat.clear.eq(block == 0),
                        beat.emit.eq(last_block & ~stored.blank),
                    ]
                with m.Default():
                    m.d.sync += [beat.clear.eq(entry.fresh), beat.emit.eq(stored.debut)]
            with m.If(stored.blank):  # Its index and value mean nothing, and must disturb nothing.
                m.d.sync += beat.value.eq(0)
                with m.If(blocks_outermost):
                    m.d.sync += beat.clear.eq(0)

        with m.If(self.start):
            m.d.sync += [block.eq(0), first_entry.eq(1)]
        return m
