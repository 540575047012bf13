PENALTY_PER_TOKEN = 0.002


def short_and_right(row):
    return row["f1"] - PENALTY_PER_TOKEN * row["tokens"]
