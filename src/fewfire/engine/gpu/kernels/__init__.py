"""Triton code. Names in capitals are compiled in; an argument of None removes the code that uses it.

A program's threads exchange values through global memory, under one rule: between two barriers, an address
that is written is not otherwise touched, and no program touches what another writes. The rule assumes
nothing about which thread holds which element. It is why buffers come in two halves that take turns: the
compiler may give one element to several warps, so even an update in place could race with itself.
"""
