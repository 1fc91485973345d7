"""The top level: commands, ports, and the wiring of the parts."""

from amaranth import Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from fewfire.hardware._config import ADDRESS_BITS, SHIFT_BITS, Config
from fewfire.hardware._rtl.array import ProcessingArray
from fewfire.hardware._rtl.layouts import VALUE, Layouts, Product
from fewfire.hardware._rtl.lists import Lists
from fewfire.hardware._rtl.prefetcher import Prefetcher
from fewfire.hardware._rtl.sequencer import Sequencer

MAX_LOCAL_VALUES = 1 << 20  # Amaranth takes about a minute to write out memories of this size.


class Core(wiring.Component):
    """deltas -> Lists -> Sequencer -> Prefetcher -> ProcessingArray -> sums, errors or memory.

    Every field is a port of its own, so that the Verilog needs no table of bit positions.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._layouts = config, Layouts(config)
        column, word = self._layouts.column, self._layouts.word.size
        super().__init__(
            {
                "command_valid": In(1),
                "command_ready": Out(1),
                "command_product": In(Product),
                "command_blocks": In(self._layouts.blocks),
                "command_shift": In(SHIFT_BITS),
                "command_base": In(ADDRESS_BITS),
                "delta_valid": In(1),
                "delta_ready": Out(1),
                "delta_index": In(column),
                "delta_value": In(VALUE),
                "delta_blank": In(1),
                "delta_last": In(1),
                "delta_final": In(1),
                "sum_valid": Out(1),
                "sum_ready": In(1),
                "sum_word": Out(word),
                "gradient_valid": In(1),
                "gradient_ready": Out(1),
                "gradient_word": In(word),
                "error_valid": Out(1),
                "error_ready": In(1),
                "error_index": Out(column),
                "error_value": Out(VALUE),
                "request_valid": Out(1),
                "request_ready": In(1),
                "request_write": Out(1),
                "request_address": Out(ADDRESS_BITS),
                "request_word": Out(word),
                "reply_valid": In(1),
                "reply_word": In(word),
                "saturated": Out(1),
                "overflow": Out(1),
                "refused": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.lists = lists = Lists(self._config)
        m.submodules.sequencer = sequencer = Sequencer(self._config)
        m.submodules.prefetcher = prefetcher = Prefetcher(self._config)
        m.submodules.array = array = ProcessingArray(self._config)
        wiring.connect(m, lists.entries, sequencer.entries)
        wiring.connect(m, sequencer.beats, prefetcher.beats)
        wiring.connect(m, prefetcher.fetched, array.fetched)

        command, start = self._accept_commands(m, done=array.done, clipped=array.clipped)
        m.d.comb += [part.command.eq(command) for part in (lists, sequencer, array)]
        m.d.comb += [lists.start.eq(start), sequencer.start.eq(start), self.overflow.eq(lists.overflow)]

        for field, _ in self._layouts.delta:
            m.d.comb += lists.deltas.payload[field].eq(getattr(self, f"delta_{field}"))
        # The weight gradient only writes and the other products only read, so the port needs no arbiter.
        writing, result = command.product == Product.WEIGHT_GRADIENT, array.results.payload
        m.d.comb += [
            lists.deltas.valid.eq(self.delta_valid),
            self.delta_ready.eq(lists.deltas.ready),
            array.gradients.valid.eq(self.gradient_valid),
            array.gradients.payload.eq(self.gradient_word),
            self.gradient_ready.eq(array.gradients.ready),
            self.error_valid.eq(array.errors.valid),
            self.error_index.eq(array.errors.payload.index),
            self.error_value.eq(array.errors.payload.value),
            array.errors.ready.eq(self.error_ready),
            self.sum_valid.eq(array.results.valid & ~writing),
            self.sum_word.eq(result.word),
            array.results.ready.eq(Mux(writing, self.request_ready, self.sum_ready)),
            self.request_valid.eq(Mux(writing, array.results.valid, prefetcher.reads.valid)),
            self.request_write.eq(writing),
            self.request_address.eq(command.base + Mux(writing, result.offset, prefetcher.reads.payload)),
            self.request_word.eq(result.word),
            prefetcher.reads.ready.eq(self.request_ready),
            prefetcher.replies.valid.eq(self.reply_valid),
            prefetcher.replies.payload.eq(self.reply_word),
        ]
        return m

    def _accept_commands(self, m: Module, *, done: Signal, clipped: Signal) -> tuple[Signal, Signal]:
        """The running command, and a pulse in its first cycle."""
        command, start, busy = Signal(self._layouts.command), Signal(), Signal()
        product, blocks = self.command_product, self.command_blocks
        # A product may run once the one before it has left its operands on chip: the lists, then G.
        furthest = Signal(2)
        in_range = (blocks != 0) & (blocks <= self._config.blocks(self._config.rows))
        follows = (product <= furthest) & ~self.overflow & (blocks == command.blocks)
        allowed = Mux(product == Product.FORWARD, in_range, follows)

        m.d.comb += self.command_ready.eq(~busy)
        m.d.sync += start.eq(0)
        with m.If(done):
            m.d.sync += busy.eq(0)
        with m.If(clipped):
            m.d.sync += self.saturated.eq(1)
        with m.If(self.command_valid & self.command_ready):
            m.d.sync += self.refused.eq(~allowed)
            with m.If(allowed):
                m.d.sync += [start.eq(1), busy.eq(1), self.saturated.eq(0)]
                m.d.sync += furthest.eq(Mux(product == Product.FORWARD, 1, 2))
                for field, _ in self._layouts.command:
                    m.d.sync += command[field].eq(getattr(self, f"command_{field}"))
        return command, start


def build_core(config: Config) -> Core:
    """Checks first, as Amaranth warns of a component that was made and never used."""
    values = config.lanes * (config.gradient_words + Layouts(config).slots)
    if values > MAX_LOCAL_VALUES:
        raise ValueError(
            f"the elements would hold {values:,} values, over the limit of {MAX_LOCAL_VALUES:,}; "
            "lower gradient_words or lanes"
        )
    return Core(config)
