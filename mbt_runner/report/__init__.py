"""From finished steps to tables."""
