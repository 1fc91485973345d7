"""The on-chip index and value lists of one sequence."""

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out

from fewfire.hardware._config import Config
from fewfire.hardware._rtl.layouts import Layouts, Product


class Lists(wiring.Component):
    """Records the deltas during the forward product, and walks them from the end for the other two.

    The store is a ring, so a sequence that does not fit still has a correct forward product. It raises
    `overflow`, and cannot be walked again.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._layouts = config, Layouts(config)
        super().__init__(
            {
                "start": In(1),
                "command": In(self._layouts.command),
                "deltas": In(stream.Signature(self._layouts.delta)),
                "entries": Out(stream.Signature(self._layouts.entry)),
                "overflow": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        config, layouts = self._config, self._layouts
        delta, entry = self.deltas.payload, self.entries.payload
        forward = self.command.product == Product.FORWARD

        m.submodules.store = store = memory.Memory(shape=layouts.stored, depth=config.entries, init=[])
        write, read = store.write_port(), store.read_port()

        def following(address: Value) -> Value:
            return Mux(address == config.entries - 1, 0, address + 1)

        # One bit a column finds its first use in either direction. The weight gradient needs both:
        # it clears an accumulator at one and writes it out at the other, so no cycle goes to either.
        seen = Signal(config.columns)
        column = Mux(forward, delta.index, read.data.index)
        is_seen = seen.bit_select(column, 1)

        recording = Signal()
        wrapped = Signal()
        newest = Signal.like(write.addr)
        unread = Signal(range(config.entries + 1))
        gradient_words = Signal(range(config.gradient_words + config.blocks(config.rows) + 1))
        m.d.comb += [
            self.deltas.ready.eq(recording & (unread != config.entries)),
            write.en.eq(self.deltas.valid & self.deltas.ready),
            write.data.index.eq(delta.index),
            write.data.value.eq(delta.value),
            write.data.blank.eq(delta.blank),
            write.data.last.eq(delta.last | delta.final),
            write.data.debut.eq(~is_seen & ~delta.blank),
        ]
        with m.If(write.en):
            m.d.sync += [write.addr.eq(following(write.addr)), newest.eq(write.addr)]
            with m.If(write.addr == config.entries - 1):
                m.d.sync += wrapped.eq(1)
            with m.If(~delta.blank):
                m.d.sync += is_seen.eq(1)
            with m.If(write.data.last):
                m.d.sync += gradient_words.eq(gradient_words + self.command.blocks)
            with m.If(delta.final):
                m.d.sync += recording.eq(0)
        with m.If(write.en & wrapped | (gradient_words > config.gradient_words)):
            m.d.sync += self.overflow.eq(1)

        walks = Signal(layouts.blocks)  # from the end, still to be made
        m.d.comb += [
            read.en.eq(((unread != 0) | (walks != 0)) & (~self.entries.valid | self.entries.ready)),
            entry.stored.eq(read.data),
            entry.fresh.eq(~is_seen),
        ]
        m.d.sync += unread.eq(unread + write.en - (read.en & forward))
        with m.If(self.entries.valid & self.entries.ready):
            m.d.sync += self.entries.valid.eq(0)
            with m.If(~forward & ~entry.stored.blank):
                m.d.sync += is_seen.eq(~entry.stored.debut)
        with m.If(read.en):
            m.d.sync += self.entries.valid.eq(1)
            with m.If(forward):
                m.d.sync += [read.addr.eq(following(read.addr)), entry.final.eq(~recording & (unread == 1))]
            with m.Elif(read.addr == 0):
                m.d.sync += [read.addr.eq(newest), entry.final.eq(1), walks.eq(walks - 1)]
            with m.Else():
                m.d.sync += [read.addr.eq(read.addr - 1), entry.final.eq(0)]

        with m.If(self.start):
            m.d.sync += seen.eq(0)
            with m.If(forward):
                m.d.sync += recording.eq(1)
                m.d.sync += [x.eq(0) for x in (write.addr, read.addr, wrapped, gradient_words, self.overflow)]
            with m.Else():
                m.d.sync += [
                    read.addr.eq(newest),
                    walks.eq(Mux(self.command.product == Product.BACKWARD, 1, self.command.blocks)),
                ]
        return m
