"""Reads weights ahead of the array, to hide the memory's latency."""

from amaranth import Module, Mux
from amaranth.lib import stream, wiring
from amaranth.lib.fifo import SyncFIFOBuffered
from amaranth.lib.wiring import In, Out

from fewfire.hardware._config import Config
from fewfire.hardware._rtl.layouts import Layouts


class Prefetcher(wiring.Component):
    """Asks for each beat's word, and queues the beat until the word is back.

    A beat holds its place in the queue for as long as its word is under way or waiting. So there is always
    room for a reply, and the memory is never asked to hold one.
    """

    def __init__(self, config: Config) -> None:
        self._depth, self._layouts = config.prefetch, Layouts(config)
        super().__init__(
            {
                "beats": In(stream.Signature(self._layouts.beat)),
                "reads": Out(stream.Signature(self._layouts.offset)),
                "replies": In(stream.Signature(self._layouts.word, always_ready=True)),
                "fetched": Out(stream.Signature(self._layouts.fetched)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.beats = beats = SyncFIFOBuffered(width=self._layouts.beat.size, depth=self._depth)
        m.submodules.words = words = SyncFIFOBuffered(width=self._layouts.word.size, depth=self._depth)
        newest, oldest = self.beats.payload, self._layouts.beat(beats.r_data)
        m.d.comb += [
            self.reads.valid.eq(self.beats.valid & newest.read & beats.w_rdy),
            self.reads.payload.eq(newest.offset),
            self.beats.ready.eq(beats.w_rdy & (~newest.read | self.reads.ready)),
            beats.w_en.eq(self.beats.valid & self.beats.ready),
            beats.w_data.eq(newest),
            words.w_en.eq(self.replies.valid),
            words.w_data.eq(self.replies.payload),
            self.fetched.payload.beat.eq(oldest),
            self.fetched.payload.weights.eq(Mux(oldest.read, words.r_data, 0)),
            self.fetched.valid.eq(beats.r_rdy & (~oldest.read | words.r_rdy)),
            beats.r_en.eq(self.fetched.valid & self.fetched.ready),
            words.r_en.eq(beats.r_en & oldest.read),
        ]
        return m
