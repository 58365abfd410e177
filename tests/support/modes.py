MODES = ["direct", "anchor", "volcano", "rvd", "vcd", "volcano+anchor", "volcano+rvd"]
