"""Turns files and hub datasets, in the layouts that people have them in, into questions."""
