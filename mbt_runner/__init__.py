"""From a spec to cells, steps, a schedule and a report. Nothing here imports torch."""
