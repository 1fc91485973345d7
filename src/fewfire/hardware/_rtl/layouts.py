"""The records that pass between the parts of the core."""

import enum

from amaranth import Shape, signed
from amaranth.lib import data

from fewfire.hardware._config import ADDRESS_BITS, DATA_BITS, SHIFT_BITS, Config

VALUE = signed(DATA_BITS)


class Product(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    WEIGHT_GRADIENT = 2


class Layouts:
    def __init__(self, config: Config) -> None:
        blocks = config.blocks(config.rows)
        self.slots = max(blocks, config.columns)  # accumulators in each element
        self.slot = Shape.cast(range(self.slots))
        self.column = Shape.cast(range(config.columns))
        self.blocks = Shape.cast(range(blocks + 1))
        self.offset = Shape.cast(range(blocks * config.columns))
        self.gradient_address = Shape.cast(range(config.gradient_words))
        self.accumulator = signed(config.accumulator_bits)
        self.word = data.ArrayLayout(VALUE, config.lanes)

        self.command = data.StructLayout(
            {"product": Product, "blocks": self.blocks, "shift": SHIFT_BITS, "base": ADDRESS_BITS}
        )
        delta = {
            "index": self.column,
            "value": VALUE,
            "blank": 1,  # lists no column, and exists to carry `last`
            "last": 1,  # ends its step
        }
        self.delta = data.StructLayout({**delta, "final": 1})
        self.stored = data.StructLayout({**delta, "debut": 1})  # debut: the sequence's first use of a column
        self.entry = data.StructLayout(
            {
                "stored": self.stored,
                "fresh": 1,  # a backward walk meets this column for the first time
                "final": 1,  # ends a walk over the lists
            }
        )
        # One cycle's work for the whole array: one word of one column.
        self.beat = data.StructLayout(
            {
                "value": VALUE,
                "slot": self.slot,
                "offset": self.offset,  # of the word in W, or in its gradient
                "gradient_address": self.gradient_address,
                "read": 1,  # needs a word of W
                "take": 1,  # needs a word of G from outside
                "clear": 1,  # the accumulator starts from zero
                "emit": 1,  # the accumulator is then complete, and leaves
                "final": 1,  # ends the command
            }
        )
        self.fetched = data.StructLayout({"beat": self.beat, "weights": self.word})
        self.result = data.StructLayout({"offset": self.offset, "word": self.word})
        self.error = data.StructLayout({"index": self.column, "value": VALUE})
