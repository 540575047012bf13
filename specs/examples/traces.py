import re


def names_the_answer(row):
    return row["answer"].lower() in row["reasoning"].lower()


def doubts(row):
    return len(re.findall(r"\b(?:wait|hmm|actually|maybe)\b", row["reasoning"], re.IGNORECASE))
