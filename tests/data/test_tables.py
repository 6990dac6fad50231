import csv
import datetime
import gzip
import io
import json
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnlab.config.layers import override
from attnlab.data.readers.inputs import input_chunks
from attnlab.errors import UserError
from tests.support import config_of, read

PAIRS = [
    ('Er sagte: "Ja, gern."', 'He said; "Yes."'),
    ("zwei Zeilen", "two lines"),
    ("NA", "NULL"),
    ("007", "1e5"),
]
# With a title, a header in another order and letter case, empty rows and a cell of two lines.
MESSY = [["My corpus", ""], ["", ""], ["EN", "De"], *[[t, s] for s, t in PAIRS], ["", ""]]
MESSY[4][1] = "zwei\nZeilen"
LANGUAGES = {"source_lang": "de", "target_lang": "en"}


def _delimited(rows, delimiter, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def _workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([None if cell == "" else cell for cell in row])
    book.save(content)
    return content.getvalue()


def _json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


FORMS = {
    "plain.tsv": "".join(f"{s}\t{t}\n" for s, t in PAIRS),
    "commas.csv": _delimited(MESSY, ","),
    "semicolons.CSV": _delimited(MESSY, ";").encode("utf-8-sig"),
    "hinted.csv": "sep=;\n" + _delimited(MESSY, ";", quoting=csv.QUOTE_ALL),
    "packed.csv.gz": gzip.compress(_delimited(MESSY, ",").encode()),
    "names.csv": _delimited([["id", "English", "German"], *[[1, t, s] for s, t in PAIRS]], ","),
    "wide title.csv": _delimited(
        [["Corpus", "2024"], ["text_en", "German sentence"], *MESSY[3:]], ","
    ),
    "excel.txt": _delimited(MESSY, "\t").encode("utf-16"),
    "book.xlsx": _workbook(pairs=MESSY),
    "book.xlsx.gz": gzip.compress(_workbook(pairs=MESSY)),
    "flat.jsonl": _json_lines({"id": 1, "en": t, "de": s} for s, t in PAIRS),
    "usual.jsonl": _json_lines({"target": t, "source": s} for s, t in PAIRS),
    "array.json": json.dumps([{"en": t, "de": s} for s, t in PAIRS], indent=2).encode("utf-16"),
    "bars.txt": "".join(f"{s} ||| {t}\n" for s, t in PAIRS),
    "comments.tsv": '# A "corpus"\n#\n' * 3 + "".join(f"{s}\t{t}\n" for s, t in PAIRS),
    "comments.csv": "# Made in 2024, by us\n# a, b, c\n" * 3 + _delimited(PAIRS, ","),
    "commented header.csv": "# Made by us\n# " + _delimited(MESSY[2:], ";"),
    "hub.jsonl": _json_lines({"id": "1", "translation": {"en": t, "de": s}} for s, t in PAIRS),
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_pairs_and_the_same_input(saved, name):
    path = saved(name, FORMS[name])
    assert read(path, **LANGUAGES) == PAIRS
    data = override(config_of().data, LANGUAGES)
    chunks = input_chunks(path, data, 3, as_table=name.endswith(".txt"))
    assert [line for chunk in chunks for line in chunk] == [source for source, _ in PAIRS]


@pytest.mark.parametrize(
    ("content", "pairs"),
    [
        ('"a\tx\nb\ty\n', [('"a', "x"), ("b", "y")]),
        ('"a\tx\nb"\ty\n', [('"a', "x"), ('b"', "y")]),
        ('"a"\t"x"\nb "c"\ty\n', [('"a"', '"x"'), ('b "c"', "y")]),
        ('"a, b"\t"say ""x"""\n', [("a, b", 'say "x"')]),
        ('"a\tb"\tx\nc\ty\n', [("a\tb", "x"), ("c", "y")]),
        ("Liste\n\nSatz\tSinn\nEr geht.\tHe goes.\n", [("Er geht.", "He goes.")]),
        ("Hund\t\ncat\tKatze\nA b c.\tD.\n", [("Hund", ""), ("cat", "Katze"), ("A b c.", "D.")]),
        ("source\ttarget\tnote\na\tx\nb\ty\nc\tz\tok\n", [("a", "x"), ("b", "y"), ("c", "z")]),
        ("#tag\t#Tag\n# of\tZahl\nb\ty\n", [("#tag", "#Tag"), ("# of", "Zahl"), ("b", "y")]),
        ("de\ten\nist\tis\nsein\tis\n", [("ist", "is"), ("sein", "is")]),
        ("a ||| b\tx\n", [("a ||| b", "x")]),
        ("English\tGerman\nEnglish\tEnglisch\n", [("English", "Englisch")]),
        ("a\tx\t\nb\ty\t\n", [("a", "x"), ("b", "y")]),
        ("de\tD EY\nen\tEH N\n", [("de", "D EY"), ("en", "EH N")]),
        ("de\ten\na\tx\nde\ten\nb\ty\n", [("a", "x"), ("b", "y")]),
    ],
)
def test_tab_separated_text(saved, content, pairs):
    assert read(saved("a.tsv", content)) == pairs


@pytest.mark.parametrize("first", ["#", "#tag", "% off", "// x"])
def test_a_pair_that_starts_like_a_comment_is_kept(saved, first):
    assert read(saved("a.csv", f"{first},x\nb,y\n")) == [(first, "x"), ("b", "y")]


def test_a_third_column_throughout_gets_a_note(saved, caplog):
    caplog.set_level("INFO")
    path = saved(
        "deu.txt", "Go.\tGeh.\tCC-BY 2.0 (France) #1\nHi.\tHallo!\tCC-BY 2.0 (France) #2\n"
    )
    assert read(path) == [("Go.", "Geh."), ("Hi.", "Hallo!")]
    assert "first two" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "a\tx\nb\tstray\ty\nc\tz\n", r"a\.tsv, line 2: has 3 columns"),
        ("a.tsv", "a\tx\n" * 2000 + "b y\n", r"line 2001: has 1 column"),
        ("a.txt", "only\none side\n", r"line 1: .*'only'.*data\.separator.*SOURCE,TARGET"),
        ("a.tsv", "1\ta\tx\n2\tb\ty\n", "which to read.*source_column"),
        ("a.tsv", "links\trechts\tmehr\nEr geht.\tHe goes.\tOK!\n", "which to read"),
        ("a.tsv", "1.25\ta\tx\n1.1\tb\ty\n\tc\tz\n", "which to read"),
        ("a.tsv", "source\ttarget\tnote\na\tx\tok\nb y\tok\nc\tz\tok\n", "line 3: has 2 columns"),
        ("a.csv", "de,en,fr\na,b,c\n", "which to read"),
        ("a.csv", 'a,x\n"b,y\nc,z\n', r"a\.csv, line 2: .*quotes"),
        ("a.jsonl", '{"de": "a", "en": "x"}\n{"de": "b"}\n', "line 2: has no text for 'en'"),
        ("a.jsonl", '{"de": "\\ud800", "en": "x"}\n', "line 1: .*Unicode"),
        ("a.json", '[\n{"de": "a", "en": "x"},\n"b"]', "item 2: not a JSON object"),
        ("a.json", '[\n{"de": "a", "en": "x"},\n{"de"', "line 3: not a JSON object .*':'"),
        ("a.json", '[{"de": "a", "en": "x"}, {"de": "b"}]', "item 2: has no text for 'en'"),
        ("a.jsonl", '{"de": "a", "en": "x"}\n\nb\n', "line 3: not a JSON object"),
        ("a.xlsx", "a\tx\n", "no Excel workbook"),
        ("a.xlsx", _workbook(one=PAIRS, two=PAIRS), "'one', 'two'.*sheet"),
        ("a.ods", "", r"Cannot read \.ods"),
    ],
)
def test_what_is_ambiguous_is_refused(saved, name, content, message):
    with pytest.raises(UserError, match=message):
        read(saved(name, content))


def test_columns_by_name_or_number(saved):
    path = saved("a.csv", "id,Old Text,New\n1,a b.,x!\n2,c d.,y!\n")
    assert read(path, source_column="new", target_column="old text") == [
        ("x!", "a b."),
        ("y!", "c d."),
    ]
    assert read(path, source_column="2", target_column="3") == [("a b.", "x!"), ("c d.", "y!")]
    with pytest.raises(UserError, match="no source column 'older'"):
        read(path, source_column="older", target_column="3")


@pytest.mark.parametrize(
    "codes",
    [["eng\tfra"], ["eng\tfra"] * 3, ["eng\tfra", "deu\tspa", "cmn_Hans\tita"], ["kab\tber"] * 2],
)
@pytest.mark.parametrize("languages", [{}, {"source_lang": "en", "target_lang": "fr"}])
def test_language_codes_in_every_row_are_neither_header_nor_text(saved, codes, languages):
    pairs = [("a dog", "un chien"), ("It rains.", "Il pleut."), ("Go!", "Va !")][: len(codes)]
    rows = [f"{code}\t{s}\t{t}\n" for code, (s, t) in zip(codes, pairs, strict=True)]
    path = saved("test.txt", "".join(rows))
    assert read(path, source_column="3", target_column="4", **languages) == pairs
    data = override(config_of().data, {"source_column": "3", **languages})
    assert list(input_chunks(path, data, 9, as_table=True)) == [[source for source, _ in pairs]]
    with pytest.raises(UserError, match=r"which to read.*a dog"):
        read(path, **languages)


@pytest.mark.parametrize(
    ("name", "content", "source", "target"),
    [
        ("a.tsv", "walk\twalked\tV;PST\n", "1,3", "2"),
        ("a.csv", "Tags,Form,Lemma\nV;PST,walked,walk\n", "lemma, tags", "form"),
        ("a.csv", '"lemma, tags",form\nwalk V;PST,walked\n', "lemma, tags", "form"),
        ("a.jsonl", '{"a": "walk", "b": "walked", "c": "V;PST"}', "a,3", "b"),
    ],
)
def test_several_columns_are_joined(saved, name, content, source, target):
    path = saved(name, content)
    assert read(path, source_column=source, target_column=target) == [("walk V;PST", "walked")]
    with pytest.raises(UserError, match="a column each"):
        read(path, source_column="1,2", target_column="2")


@pytest.mark.parametrize(
    ("name", "content", "separator"),
    [
        ("a.txt", "a, b => x\n", "=>"),
        ("a.txt", '"a, b",x\n', ","),
        ("a.csv", "a, b:x\n", ":"),
        ("a.csv", "a, b\tx\n", r"\t"),
        ("a.tsv", "a, b\tx\n", "=>"),  # a dev set beside a training corpus that needs the setting
    ],
)
def test_a_separator_by_its_setting(saved, name, content, separator):
    path = saved(name, content)
    assert read(path, separator=separator) == [("a, b", "x")]
    data = override(config_of().data, {"separator": separator})
    assert list(input_chunks(path, data, 9)) == [["a, b"]]


def test_a_json_array_on_one_long_line(saved):
    path = saved("a.json", json.dumps([{"de": "a" * 1000, "en": "x"}] * 1100))
    assert read(path) == [("a" * 1000, "x")] * 1100


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("Liste\n\nSatz\tSinn\nEr geht.\tHe goes.\n", "taking line 3 for a header"),
        ("Corpus\t2024\ninput\toutput\nEr geht.\tHe goes.\n", "above line 2"),
    ],
)
def test_a_row_that_might_be_a_pair_is_not_skipped_in_silence(saved, caplog, content, warning):
    assert read(saved("a.tsv", content)) == [("Er geht.", "He goes.")]
    assert warning in caplog.text


def test_a_header_of_other_languages_is_refused(saved):
    with pytest.raises(UserError, match="no column for de"):
        read(saved("a.csv", "fr,en\na,x\n"), **LANGUAGES)
    with pytest.raises(UserError, match="no column for mt"):
        read(saved("a.jsonl", '{"gd": "a", "en": "x"}'), source_lang="mt", target_lang="en")


def test_a_sheet_by_name_and_cells_that_are_numbers(saved):
    path = saved("a.xlsx", _workbook(one=PAIRS, two=[["sieben", 7], ["wahr", True], ["halb", 0.5]]))
    assert read(path, sheet="two") == [("sieben", "7"), ("wahr", "TRUE"), ("halb", "0.5")]


def test_letters_lost_on_export_draw_a_warning(saved, caplog):
    read(saved("a.csv", "Wie geht's?,How are you?\nWas?!,What??\nJa?,Yes?\n"))
    assert not caplog.text
    read(saved("b.csv", "Gr??e,Greetings\nsch?n,nice\n"))
    assert "in place of letters" in caplog.text


CELLS = st.text("ab ,;\"'\t|\nü€", max_size=8).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_is_read_back(pairs, delimiter):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.csv")
        path.write_bytes(_delimited([("de", "en"), *pairs], delimiter).encode())
        assert read(path) == [tuple(cell.replace("\n", " ") for cell in pair) for pair in pairs]


@settings(max_examples=600)
@given(
    st.sampled_from(list(FORMS)),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=3)), max_size=4),
    st.sampled_from([{}, LANGUAGES, {"source_column": "2"}, {"encoding": "cp1252"}]),
)
def test_a_mangled_file_gives_pairs_or_one_message(name, edits, data):
    content = bytearray(FORMS[name].encode() if isinstance(FORMS[name], str) else FORMS[name])
    for place, removed, added in edits:
        at = int(place * len(content))
        content[at : at + removed] = added
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        try:
            outcome = read(Path(folder, name), **data)
        except UserError as error:
            outcome = str(error)
    assert name in outcome or all("\n" not in source + target for source, target in outcome)


def _formatted(value, style, column="B"):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in (["source", "target", "note"], ["a", "x", ""]):
        book.active.append(row)
    cell = book.active[f"{column}2"]
    cell.value, cell.number_format = value, style
    book.save(content)
    return content.getvalue()


@pytest.mark.parametrize(
    ("value", "style", "shown"),
    [
        (0.5, "0%", "50%"),
        (0.0725, "0.00%", "7.25%"),
        (3.5, "0.00", "3.50"),
        (-2.675, "0.00", "-2.68"),
        (2.5, "0", "3"),
        (7, "000", "007"),
        (1234567, "#,##0", "1,234,567"),
        (0.1 + 0.7, "General", "0.8"),
        (0.00001, "General", "0.00001"),
        (datetime.date(2024, 3, 4), "yyyy\\-mm\\-dd", "2024-03-04"),
    ],
)
def test_a_cell_is_read_as_excel_shows_it(saved, value, style, shown):
    assert read(saved("a.xlsx", _formatted(value, style))) == [("a", shown)]


@pytest.mark.parametrize(
    ("value", "style"),
    [
        (datetime.date(2024, 3, 4), "d-mmm"),
        (datetime.time(9, 30), "h:mm"),
        (0.5, "# ?/?"),
        (100000, "0.00E+00"),
        (3.5, '"$"#,##0.00'),
    ],
)
def test_a_cell_in_another_format_is_refused_if_its_column_is_read(saved, value, style):
    with pytest.raises(UserError, match=r"a\.xlsx, cell B2: .* as Text"):
        read(saved("a.xlsx", _formatted(value, style)))
    assert read(saved("a.xlsx", _formatted(value, style, column="C"))) == [("a", "x")]
