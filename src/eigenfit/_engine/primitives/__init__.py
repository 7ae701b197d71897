"""The few operations that touch every value of the data.

Each function marked `@primitive` is written in the standard, and a backend can replace it: see
`Backend.replacement`. It gets its block raw, with the `Reading` still to be applied, so a
replacement need copy nothing. No other code reads a block's x.
"""
