MODES = ["direct", "volcano", "rvd", "vcd", "anchor", "volcano+rvd", "volcano+anchor"]
