MODES = [
    "direct",
    "anchor",
    "volcano",
    "verify",
    "rvd",
    "vcd",
    "m3id",
    "icd",
    "volcano+anchor",
    "volcano+rvd",
    "verify+anchor",
    "verify+rvd",
]
