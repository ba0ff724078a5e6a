"""Values that nobody expects. Each must be stored exactly, or be refused in the trial that sent it."""

import functools

NAN, INFINITY = float("nan"), float("inf")

ATTRIBUTES = {
    "an attribute past 64 bits": 2**70 + 1,
    "an attribute of 17 digits": 0.1 + 0.2,
    "an attribute that is not finite": [NAN, INFINITY, -INFINITY],
    "an attribute with control characters": '\0\x1b[2J\r\n\u2028"\\',
    "an attribute that is not UTF-8": "caf\udce9",
    "a long attribute": "\N{SNOWMAN}" * 20_000,
    "a deep attribute": functools.reduce(lambda inner, _: [inner], range(150), []),
    "an attribute that JSON lacks": {1j},
}
REPORTS = {  # each is followed by a save, which carries its step and value
    "a step of 15 digits": (10**14 + 1, 1e300),
    "a step in nanoseconds": (1_800_000_000_123_456_789, 5e-324),
    "a step past 64 bits": (2**70, 1e300),
    "a report of NaN": (1001, NAN),
    "a report of infinity": (1002, -INFINITY),
}
CURVES = {
    "a curve with a huge step": (2**70, "loss", 1.0),
    "a curve with an odd name": (0, "a:b\n\udce9", 1.0),
    "a curve of NaN": (0, "nan", NAN),
}
OUTPUT = {
    "output that is not UTF-8": b"\xff\xfe\0\x80\n",
    "a long line of output": b"=" * 300_000 + b"\n",
    "output with escapes": b"\x1b]0;title\x07\x1b[2J\r\r\n",
}
NAMES = (*ATTRIBUTES, *REPORTS, *CURVES, *OUTPUT)
