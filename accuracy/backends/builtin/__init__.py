"""Each module here is a backend, named after it with "-" for "_".

It has `prepare(fn, inputs)`. It may set `DEVICE`, the only type of device that it runs on, and
`FOLLOWS_NUMERICS`, if `prepare` also takes the declared `numerics`. It is imported as soon as it is
asked for, so it imports its runtime only when that is needed.
"""
