"""Checkpoints on disk: the files of one checkpoint, and the folder that holds them all."""
