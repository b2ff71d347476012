import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.errors import InvalidArgument
from ardor.evaluate.datasets import EvaluationQuery, read_queries

ID_A, ID_B = "urn:air:acme.example:a", "urn:air:acme.example:b"
EXPECTED = [
    EvaluationQuery("päy, then; go", frozenset({ID_A, ID_B})),
    EvaluationQuery("a joke"),
]


@pytest.fixture
def query_reader(tmp_path):
    def round_trip_queries(content, name="queries.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_queries(tmp_path / name)

    return round_trip_queries


@pytest.mark.parametrize(
    "content",
    [
        f'text,relevant\n"päy, then; go",{ID_A} {ID_B}\na joke,\n',
        f'\ufeffText, Relevant\r\n"päy, then; go", "{ID_A}, {ID_B}"\r\n,\r\n\r\na joke\r\n',
        f'Our queries;;\n;;\nNote;Expected;Query\nx;{ID_A}|{ID_B};"päy, then; go"\n;;a joke',
        f'```csv\ntext,relevant\n"päy, then; go",{ID_A} {ID_B}\na joke,\n```\n',
        f'sep=;\ntext;relevant\n"päy, then; go";"{ID_A};{ID_B}"\ntext;relevant\na joke;',
        f"text\trelevant\rpäy, then; go\turn:ai:ACME.example:a,{ID_B}\ra joke\t",
        f'\ufeff{{"text": "päy, then; go", "relevant": ["{ID_A}", "{ID_B}"]}}\r\n\r\n'
        '{"query": "a joke", "relevant": []}',
    ],
)
def test_common_file_dialects_parse_to_the_same_queries(query_reader, content):
    assert query_reader(content) == EXPECTED


def test_query_filter_is_parsed(query_reader):
    line = json.dumps({"text": "a", "relevant": ID_A, "filter": {"tags": ["x"]}})
    assert query_reader(line) == [EvaluationQuery("a", frozenset({ID_A}), {"tags": ["x"]})]


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("a,b\n1,2", "no row names the columns"),
        ("text,relevant\n", "no queries"),
        (f"text,relevant\npay, then go,{ID_A}", "line 2 has more cells"),
        (f'text,relevant\n"pay,{ID_A}\ngo,{ID_B}\n', "line 3.*quote"),
        (f"text,relevant\n,{ID_A}", "line 2: there is no `text`"),
        ("text,relevant\npay,wiki", "line 2: 'wiki' is not an absolute URI"),
        ("text,relevant\npäy,".encode("cp1252"), "not UTF-8"),
        ('{"text": "a", "relevant": []}\n{"text": ', "line 2 is not a JSON object"),
        ('{"text": "a", "relevant": [],}', r"column \d+: "),
        ("{\u201ctext\u201d: 1}", "line 1 has a curly quote"),
        ('{\n "entries": []\n}', "--catalog"),
        ('{"text": "a"}', "line 1: there is no `relevant`"),
        ('{"text": "a", "relevant": [], "filter": 3}', "line 1: `filter`"),
    ],
)
def test_invalid_file_error_names_the_line(query_reader, content, pattern):
    with pytest.raises(InvalidArgument, match=pattern):
        query_reader(content)


texts = st.text(st.sampled_from("ab ,;\t\n\"'é\u2028"), min_size=1).map(str.strip).filter(bool)


@given(st.lists(texts, min_size=1), st.sampled_from(",;\t"))
def test_csv_queries_round_trip(tmp_path, query_texts, delimiter):
    with (tmp_path / "q.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [("text", "relevant"), *((text, ID_A) for text in query_texts)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert [query.text for query in read_queries(tmp_path / "q.csv")] == query_texts
