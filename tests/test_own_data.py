"""Data in the layouts and formats that people have it in."""

import csv
import datetime
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_runner.prepare import prepared
from mbt_runner.ready import downstream
from mbt_stages.data.layout import Columns
from mbt_stages.data.questions import to_questions
from mbt_stages.data.records import format_of, read_records
from mbt_stages.data.values import text_of
from mbt_stages.errors import UserError
from mbt_stages.prompts import Conversation, Turn, built_in
from support import SPECS, Bench, compiled, mbt_run, write_jsonl

TITLED = [{"title": "T", "text": "One. Two."}, {"title": "U", "text": "Three."}]
UNTITLED = [{**passage, "title": ""} for passage in TITLED]
CLEAN = 'id,question,answer,context\n1,"Who, then?",007,"A ""B""\nC"\n2,Where?,NA,D\n3,What?,None,\n'


@pytest.fixture
def load(tmp_path):
    def run(content, name="data.jsonl", **columns):
        path = tmp_path / name
        if isinstance(content, list):
            pq.write_table(pa.Table.from_pylist(content), path) if "parquet" in name else write_jsonl(path, content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(to_questions(read_records(path, format_of(name), name), name, Columns(**columns)))

    return run


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


@pytest.mark.parametrize(
    ("fields", "passages"),
    [
        ({"context": [["T", ["One.", " Two."]], ["U", "Three."]]}, TITLED),
        ({"context": {"title": ["T", "U"], "sentences": [["One.", "Two."], ["Three."]]}}, TITLED),
        ({"metadata": {"context": {"title": ["T", "U"], "content": [["One.", "Two."], ["Three."]]}}}, TITLED),
        ({"ctxs": [{**passage, "score": 1} for passage in TITLED]}, TITLED),
        ({"contexts": [{"title": p["title"], "paragraph_text": p["text"]} for p in TITLED]}, TITLED),
        ({"passages": ["One. Two.", "Three."]}, UNTITLED),
        ({"Passage 1": "One. Two.", "Passage 2": "Three."}, UNTITLED),
        ({"context": "One.\n\nTwo."}, [{"title": "", "text": "One.\n\nTwo."}]),
        ({"context": "[1] One [2]"}, [{"title": "", "text": "[1] One [2]"}]),
        ({"titles": ["T", "U"], "passages": ["One. Two.", "Three."]}, TITLED),
        ({"title1": "T", "passage1": "One. Two.", "title2": "U", "passage2": "Three."}, TITLED),
        ({"title": "T", "context": "One. Two."}, TITLED[:1]),
        ({"context": []}, []),
        ({"type": "bridge"}, []),
    ],
)
def test_passages_in_each_layout_and_format(load, fields, passages):
    rows = [{"question": "Q", "answer": "A", **fields}]
    assert load(rows)[0]["passages"] == passages
    if "metadata" not in fields:
        as_json = [{k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows]
        assert load(as_csv(rows), "pandas.csv") == load(as_csv(as_json, delimiter="\t"), "data.tsv") == load(rows)


@pytest.mark.parametrize(
    ("fields", "accepted"),
    [
        ({"answer": ["A", "B"]}, ["A", "B"]),
        ({"golden_answers": ["A", "B", "A"]}, ["A", "B"]),
        ({"answers": {"text": ["A", "B"], "answer_start": [1, 2]}}, ["A", "B"]),
        ({"answers": [{"text": "A", "answer_start": 1}]}, ["A"]),
        ({"answer": {"value": "A", "aliases": ["B"]}}, ["A", "B"]),
        ({"answers_objects": [{"number": "", "spans": ["A"]}]}, ["A"]),
        ({"possible_answers": '["A", "B"]'}, ["A", "B"]),
        ({"answer": "A", "answer_aliases": ["B"], "label": "x"}, ["A", "B"]),
        ({"answer": "[0, 1]"}, ["[0, 1]"]),
        ({"answers": "[0, 1]"}, ["0", "1"]),
        ({"answer": "Washington, D.C."}, ["Washington, D.C."]),
        ({"answers": "1,000"}, ["1,000"]),
        ({"answer": False}, ["no", "false"]),
        ({"answer": "TRUE"}, ["TRUE", "yes"]),
        ({"answer": "|x| + 1"}, ["|x| + 1"]),
        ({"answer": "A|B", "context": ["x"]}, ["A|B"]),
        ({"answer": 0}, ["0"]),
        ({"answer": "Cafe\N{COMBINING ACUTE ACCENT}"}, ["Caf\N{LATIN SMALL LETTER E WITH ACUTE}"]),
        ({"answer": "1843.0"}, ["1843.0", "1843"]),
    ],
)
@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_one_answer_or_several(load, fields, accepted, name):
    [question] = load([{"query": "Q", **fields}], name)
    assert [question["answer"], *question["aliases"]] == accepted


@pytest.mark.parametrize(
    ("value", "text"), [(1843.0, "1843"), (0.5, "0.5"), (datetime.datetime(1999, 1, 2), "1999-01-02")]
)
def test_a_typed_parquet_column_gives_the_answer_as_it_was_typed(load, value, text):
    assert load([{"question": "Q", "answer": value}], "data.parquet")[0]["answer"] == text


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        "\n\n" + CLEAN.replace("\n2,", "\n\n,,,\n2,") + "\n",
        CLEAN.replace("id,question,answer,context", "ID, Question ,ANSWER,Context"),
        CLEAN.replace(",", ";").replace("Who;", "Who,"),
        CLEAN.replace("context\n", "context,,\n")
        .replace('C"\n', 'C",,\n')
        .replace("D\n", "D,,\n")
        .replace("e,\n", "e,,,\n"),
        CLEAN.replace("\n2,", "\nid,question,answer,context\n2,"),
    ],
)
def test_a_csv_as_people_save_it_gives_the_clean_files_questions(load, saved):
    clean = load(CLEAN, "data.csv")
    assert [(row["answer"], len(row["passages"])) for row in clean] == [("007", 1), ("NA", 1), ("None", 0)]
    assert load(saved, "DATA.CSV") == load(gzip.compress(CLEAN.encode()), "data.csv.gz") == clean


_CELL = (
    st.text(st.characters(codec="utf-8", exclude_characters="\r\0[({|"), min_size=1)
    .map(lambda text: text_of(text, ""))
    .filter(bool)
)


@given(st.lists(st.tuples(_CELL, _CELL), min_size=1, max_size=5), st.sampled_from(",;\t"), st.sampled_from([0, 1]))
def test_any_text_survives_a_csv(tmp_path_factory, pairs, delimiter, quoting):
    rows = [{"id": str(n), "question": question, "answer": answer} for n, (question, answer) in enumerate(pairs)]
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    path.write_text(as_csv(rows, delimiter=delimiter, quoting=quoting), "utf-8-sig", newline="")
    assert [(q["question"], q["answer"]) for q in to_questions(read_records(path, ".csv", ""), "")] == pairs


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer\nA,1\n\nB,\nC,3\nD, \n", "data.csv, row 4: it has no answer.\ndata.csv, row 6: it has no"),
        ("id,question,answer\n7,A,1\n7,B,2\n", "row 3: its id '7' is the same as in row 2"),
        ("question,answer\nA,1\nA,2\n", "row 3: its question and passages are the same as in row 2"),
        ("question,answer,context\nA,1,x\nB,2", "row 3: it has 2 cells, and the header in row 1 has 3"),
        ('question,answer\nA,1\n"B, and', "row 3: a quoted cell is broken"),
        ("question,answer\nWho, then?,1\n", "row 2: it has 3 cells, and the header in row 1 has 2. Quote"),
        ("My questions\nquestion,answer\nA,1\n", "keep nothing above the header"),
        ("Who?,Ann\nWhere?,Kent\n", "start the file with a row of names"),
        ("question,answer,Answer\nA,1,2\n", "differ only in case"),
        ("question,answer,answer\nA,1,2\n", "two columns named 'answer'"),
        ("question,answer,gold\nA,,1\n", "row 2: it has no answer"),
        ("question,answers\nA,['x' 'y']\n", "is a printed array"),
        ("question,answer,context\nA,1,\"[['T', ['One', 'Tw\"\n", "If it was cut short"),
        ("question,answer,context\nA,1,\"[array(['T'], dtype=object)]\"\n", "is a printed array"),
        ("question,answer,context,\nA,1,Big, and old\n", "row 2: it has 4 cells"),
        ('question\tanswer\n"A\t1\nB 12"\t2\n', "row 2: a quote here runs on"),
        ("question,answer\n", "has no rows"),
        ("question,answer\nA,é\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_fault_in_a_csv_is_named_by_the_row_that_a_spreadsheet_shows(load, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(content, "data.csv")


@pytest.mark.parametrize(
    ("row", "shown", "columns"),
    [
        ({"instruction": "Q", "input": "x", "answer": "A"}, "{question: input}", {"question": "instruction"}),
        ({"question": "Q", "answer": "A|B"}, '{separator: "|"}', {"separator": "|"}),
        ({"question": "Q", "answer": "A", "answer2": "B"}, "{aliases: [answer2]}", {"aliases": "answer2"}),
        (
            {"question": "Q", "answer": "A", "材料": "巴黎是法国的首都和最大的城市"},
            "{passages: 材料}",
            {"passages": "材料"},
        ),
        (
            {"question": "Q", "answer": "A", "docs": [12], "text": "A b c d e f g"},
            "{passages: text}",
            {"passages": "text"},
        ),
        ({"frage": "Q", "answer": "A"}, "{question: NAME}", {"question": "frage"}),
        ({"question": "Q", "answers": "B", "answer": "A"}, "{answer: answer}", {"answer": "answer"}),
        ({"question": "Q", "answers": "A|B"}, '{separator: "|"}', {"separator": "|"}),
        ({"question": "Q", "answer": {"en": "A"}}, "{answer: answer.en}", {"answer": "answer.en"}),
        (
            {"question": "Q", "answer": "A", "facts": "A is the one that it is."},
            "{passages: facts}",
            {"passages": "Facts"},
        ),
        ({"question": "Q", "answer": "A", "why": "A is the one that it is."}, "{passages: []}", {"passages": []}),
        ({"question": "Q", "answer": "A", "docs": ["x"], "context": "y"}, "{passages: context}", {"passages": "docs"}),
        ({"question": "Q", "answer": "A", "docs": [{"h": "T", "b": "x"}]}, "{title: KEY, text: KEY}", {"text": "b"}),
    ],
)
def test_an_ambiguous_file_shows_the_mapping_that_settles_it(load, row, shown, columns):
    with pytest.raises(UserError, match=re.escape(f"`columns: {shown}`")):
        load([row])
    assert [(found["question"], found["answer"]) for found in load([row], **columns)] == [("Q", "A")]


def test_a_mapping_reaches_into_records_and_a_misspelt_one_is_refused(load):
    row = {"q": {"Text": "Q"}, "a": "A", "b": "B", "page": "T", "body": "One. Two.", "id": "same"}
    columns = {"question": "q.text", "answer": ["a", "b"], "passages": "body", "title": "page", "id": []}
    [found] = load([row], **columns)
    assert (found["aliases"], found["passages"], found["id"] == "same") == (["B"], TITLED[:1], False)
    with pytest.raises(UserError, match=r"names 'bodi' for the passages, which it lacks\. Did you mean 'body'"):
        load([row], **columns | {"passages": "bodi"})


def test_a_separator_divides_aliases_and_leaves_the_answer_whole(load):
    text = 'question,answer,aliases\nA,"Paris, Texas","x, 1,000"\nB,"1,000","[""u, v""]"\n'
    found = [(row["answer"], row["aliases"]) for row in load(text, "data.csv", separator=",")]
    assert found == [("Paris, Texas", ["x", "1,000"]), ("1,000", ["u, v"])]
    with pytest.raises(UserError, match="row 1: `question` holds half of a character"):
        load([{"question": "\ud83d", "answer": "A"}])


def test_rows_inside_an_object_and_ids_that_do_not_depend_on_the_order(load):
    rows = [{"question": "Q", "answer": "A"}, {"question": "R", "answer": "B"}]
    assert load(json.dumps({"version": 1, "data": rows}), "data.json") == load(rows[::-1])[::-1]


@pytest.mark.parametrize("prompt", ["student", "synthesize", "solve", "rewrite", "metacognitive"])
def test_without_passages_no_prompt_points_to_documents(load, prompt):
    [question] = load([{"question": "Q", "answer": "A"}])
    [message] = Conversation.of(Turn(role="user", template=built_in(prompt))).messages(question, draft="")
    assert not re.search(r"(the|a) documents?\b|\n\n\n", message["content"])


def sharing(tmp_path, toy_spec, *settings):
    def row(question, answer, passage):
        return {"question": question, "answer": answer, "context": passage}

    same = [row("Who won?", "Ann", "x"), row("Who lost?", "Bob", "y"), row("2+3?", "5", "")]
    write_jsonl(tmp_path / "test.jsonl", same)
    write_jsonl(
        tmp_path / "train.jsonl", [row("who  WON", "ann.", "z"), row("Who lost?", "Cy", "z"), row("2-3?", "-1", "")]
    )
    return Bench(tmp_path / "store", toy_spec, *settings)


def test_a_question_in_both_training_and_evaluation_stops_every_model(tmp_path, toy_spec):
    bench = sharing(tmp_path, toy_spec, "overlap=stop")
    bench.experiment = prepared(bench.experiment, set(), set(), False)
    message = "train.jsonl shares 1 of its questions with test, such as 'who  WON'"
    assert [message in failure for failure in bench.run().failures()] == [True]
    steps = bench.experiment.wanted_steps()
    assert {step.key for step in steps if step.model} <= downstream(steps, [bench.step("check/overlap").key])
    assert message in mbt_run("validate", toy_spec, "--set", "overlap=stop").stderr
    assert (
        "Questions: test 3 (1 with no passages)"
        in mbt_run("validate", toy_spec, "--set", "overlap=stop", "--set", "methods=[base]").stdout
    )


def test_shared_questions_can_be_dropped_and_are_then_counted(tmp_path, toy_spec):
    bench = sharing(tmp_path, toy_spec, "overlap=drop")
    assert [row["answer"] for row in bench.run(bench.step("data/train").key).rows("data/train")] == ["Cy", "-1"]
    notes = ["data/train left out 1 of 3 (also evaluated on: 1)", "data/train has no passages for 1 of 3 questions"]
    assert set(notes) <= set(bench.report().results[0].notes)


def test_only_the_papers_own_splits_are_taken_on_trust():
    def checks(*settings):
        steps = prepared(compiled(SPECS / "table1.yaml", *settings), set(), set(), False).steps.values()
        return [list(step.settings["apart"]["evaluation"]) for step in steps if step.name == "check/overlap"]

    assert (checks("datasets.musique.limit=9"), checks("datasets.hotpotqa.split=train")) == ([], [["hotpotqa"]])
