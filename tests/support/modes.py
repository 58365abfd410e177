MODES = [
    "direct",
    "anchor",
    "volcano",
    "verify",
    "rvd",
    "vcd",
    "volcano+anchor",
    "volcano+rvd",
    "verify+anchor",
    "verify+rvd",
]
