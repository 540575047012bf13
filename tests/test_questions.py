import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_stages.data.questions import to_questions
from mbt_stages.data.records import as_records, format_of, read_records
from mbt_stages.data.values import text_of
from mbt_stages.errors import UserError
from mbt_stages.prompts import Conversation, Turn, built_in
from mbt_stages.stages.load import sample

ROW = {"_id": "a", "question": "Who?", "answer": "Ann", "context": [["T", ["One.", " Two\nlines."]], ["U", ["Three."]]]}


def load(path):
    return list(to_questions(read_records(path, format_of(path.name), path.name), path.name))


def read_rows(path, suffix, name):
    return (record.fields for record in read_records(path, suffix, name))


@pytest.mark.parametrize(
    ("file", "rows"),
    [
        ("hotpotqa/dev_distractor.json", 490),
        ("hotpotqa/train.json", 399),
        ("hotpotqa/dev_hub_layout.json", 10),
        ("musique/ans_dev.jsonl", 291),
        ("musique/ans_train.jsonl", 100),
        ("2wiki/dev.json", 164),
        ("2wiki/train.json", 500),
    ],
)
def test_real_files_load_whole(shared, file, rows):
    questions = load(shared / "data" / file)
    assert len(questions) == rows
    assert all(len(question["passages"]) >= 2 and question["passages"][0]["text"] for question in questions)
    assert any(question["aliases"] for question in questions) == file.startswith("musique")


@pytest.mark.parametrize("file", ["hotpotqa/dev_distractor.json", "2wiki/dev.json"])
def test_the_hub_layout_in_parquet_gives_the_same_questions(shared, tmp_path, file):
    rows = [
        {
            "id": str(row["_id"]),
            "question": row["question"],
            "answer": row["answer"],
            "context": {"title": [t for t, _ in row["context"]], "sentences": [s for _, s in row["context"]]},
        }
        for row in json.loads((shared / "data" / file).read_text())
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "hub.parquet")
    assert load(tmp_path / "hub.parquet") == load(shared / "data" / file)


def test_the_student_sees_one_passage_a_line_and_users_text_stays_text():
    [question] = to_questions(as_records([(1, {**ROW, "question": "{{ 7 * 7 }} & <b>?"})], "rows"), "rows")
    [message] = Conversation.of(Turn(role="user", template=built_in("student"))).messages(question)
    assert message["content"].endswith(
        "\n\nDocument [0] (Title: T) One. Two lines.\nDocument [1] (Title: U) Three.\n\nQuestion: {{ 7 * 7 }} & <b>?"
    )


@pytest.mark.parametrize(
    ("written", "read"),
    [('"1999-01-02"', "1999-01-02"), ("1.50", "1.50"), ("0", "0"), ('"007"', "007"), ('"NA"', "NA")],
)
def test_an_answer_keeps_its_spelling(tmp_path, written, read):
    (tmp_path / "rows.json").write_text(json.dumps(ROW).replace('"Ann"', written))
    assert load(tmp_path / "rows.json")[0]["answer"] == read


@given(
    st.lists(st.text(min_size=1).map(lambda text: text_of(text, "")).filter(bool), min_size=1, max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_arrays_and_lines_as_people_save_them_give_the_same_rows(tmp_path_factory, answers, as_array, windows):
    rows = [{**ROW, "_id": index, "answer": answer} for index, answer in enumerate(answers)]
    lines = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    path = tmp_path_factory.mktemp("rows") / "rows.json"
    text = json.dumps(rows, indent=2) if as_array else lines
    path.write_text(text, "utf-8-sig" if windows else "utf-8", newline="\r\n" if windows else "\n")
    assert [question["answer"] for question in load(path)] == answers


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        (json.dumps(ROW), "rows.jsonl, row 2: its id 'a' is the same as in row 1"),
        (json.dumps({**ROW, "_id": "b", "answer": None}), "row 2: it has no answer"),
        (json.dumps({**ROW, "_id": "b", "answer": " "}), "row 2: it has no answer"),
        (json.dumps({**ROW, "_id": "b", "question": ["x"]}), "row 2: `question` must be text"),
        (json.dumps({**ROW, "_id": "b", "context": [{"a": "b"}]}), "row 2: the passages in `context` have the keys a"),
        (json.dumps({**ROW, "_id": "b", "context": [["a", "b", "c"]]}), "row 2: a passage in `context` must be text"),
        (json.dumps(ROW)[:30], "rows.jsonl, line 2: not valid JSON"),
        ('"text"', "row 2: expected an object"),
    ],
)
def test_a_bad_row_is_named(tmp_path, second_line, message):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(ROW)}\n{second_line}")
    with pytest.raises(UserError, match=re.escape(message)):
        load(tmp_path / "rows.jsonl")


@given(st.lists(st.text(max_size=12), max_size=30), st.sampled_from([None, 1, "lines"]), st.integers(180, 300))
def test_json_is_read_the_same_through_any_window(tmp_path_factory, texts, layout, window):
    rows, path = [{"a": text} for text in texts], tmp_path_factory.mktemp("rows") / "rows.json"
    text = "\n".join(map(json.dumps, rows)) if layout == "lines" else json.dumps(rows, indent=layout)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mbt_stages.data.json_text.LONGEST_ROW", window)
        path.write_text(text)
        assert list(read_rows(path, ".json", "f")) == rows
        path.write_text(f"{text}\n{{oops")
        with pytest.raises(UserError, match=f"f, line {text.count(chr(10)) + 2}: not valid JSON"):
            list(read_rows(path, ".json", "f"))
        path.write_text(json.dumps({"a": "x" * 3 * window}))
        with pytest.raises(UserError, match=f"a row may have {window} characters"):
            list(read_rows(path, ".json", "f"))


@pytest.mark.parametrize("text", ['[{"a": 1}', '[{"a": 1},]', '[{"a": 1} {"a": 2}]', "["])
def test_a_broken_array_is_refused(tmp_path, text):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(UserError, match="line 1: not valid JSON"):
        list(read_rows(tmp_path / "rows.json", ".json", "f"))


def test_a_sample_is_seeded_nested_and_blind_to_order():
    rows = [{"id": str(index)} for index in range(100)]
    assert sample(rows, 10, 0) == sample(reversed(rows), 20, 0)[:10] != sample(rows, 10, 1)
