"""Copies a cell out of a store: its model with a card, or its traces and results."""
