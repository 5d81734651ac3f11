"""The disk tier: entries in an SQLite database, which outlive the process and the boot.

`folder.py` and `schema.py` define the stored format, with `csrc/bind/tiers/sealer.h`.
"""
