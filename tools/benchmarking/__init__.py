"""The parts of tools/benchmark.

A `Stack` is a server and a client. A `Contender` is a stack, or the best of several that differ in
their settings. A `Comparison` sets farblock's contender against a peer's, on some `Job`s.
"""
