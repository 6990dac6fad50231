"""Test sets in SGML and XML, and translation memories."""

import gzip
from pathlib import Path

import pytest

from attnlab.config.layers import override
from attnlab.data.corpora import read_references
from attnlab.data.readers.inputs import input_chunks
from attnlab.errors import UserError
from tests.support import config_of, read

DATA = config_of().data
PAIRS = [("Tom & Jerry", "Tom et Jerry"), ("a <b> c", "l'été")]


def _set(kind, *docs, extra=""):
    """`docs` are an id and its one segment."""
    body = "".join(
        f'<doc sysid="ref" docid="{name}">\n<p>\n<seg id="1">{text}</seg>\n</p>\n</doc>\n'
        for name, text in docs
    )
    return f'<{kind} setid="t" srclang="any" {extra}>\n{body}</{kind}>\n'


def _xml(*parts):
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<mteval>{"".join(parts)}</mteval>'


def _wmt(name, source, *references):
    refs = "".join(
        f'<ref lang="fr" translator="{who}"><p><seg id="1">{text}</seg></p></ref>'
        for who, text in zip("AB", references, strict=False)
    )
    output = '<hyp system="s" lang="fr"><p><seg id="1">faux</seg></p></hyp>'
    src = f'<src lang="en"><p><seg id="1">{source}</seg></p></src>'
    return f'<doc id="{name}">{src}{refs}{output}</doc>'


SOURCE = _set("srcset", ("d1", "Tom &amp; Jerry"), ("d2", "a &lt;b&gt;\n c"))
FIRST = _set("refset", ("d2", "l&apos;&#233;té"), ("d1", " Tom et Jerry "), extra='refid="A"')
SECOND = _set("refset", ("d1", "Tom, Jerry"), ("d2", "été"), extra='refid="B"')
TMX = """<?xml version="1.0" encoding="UTF-8" ?>
<!DOCTYPE tmx SYSTEM "tmx14.dtd">
<tmx version="1.4"><header srclang="en"/><body>
<tu><tuv xml:lang="fr"><seg>Tom et <hi>Jerry</hi></seg></tuv>
    <tuv xml:lang="EN"><note>n</note><seg><bpt i="1">&lt;i&gt;</bpt>Tom &amp; Jerry</seg></tuv></tu>
<tu><tuv xml:lang="en"><seg><![CDATA[a <b> c]]></seg></tuv><tuv xml:lang="fr"><seg>l'été</seg></tuv>
</tu></body></tmx>
"""
FILES = {
    "src.sgm": SOURCE,
    "bare.sgm": _set("SRCSET", ("d1", "Tom & Jerry"), ("d2", "a <b> c")).replace('"1"', "1"),
    "ref.sgm": FIRST,
    "second.sgm": SECOND,
    "refs.sgm": FIRST + SECOND,
    "short.sgm": _set("refset", ("d1", "Tom")),
    "cut.sgm": SOURCE[: SOURCE.index("Jerry")],
    "ref.txt": "Tom et Jerry\nl'été\n",
    "src.xml": _xml(SOURCE),
    "ref.xml": _xml(FIRST),
    "refs.xml": _xml(FIRST, SECOND),
    "wmt.xml": _xml(
        _wmt("1", "Tom &amp; Jerry", "Tom et Jerry"),
        _wmt("suite", "?"),
        _wmt("2", "a &lt;b> c", "l'été"),
    ),
    "wmt2.xml": _xml(
        _wmt("1", "Tom &amp; Jerry", "Tom et Jerry", "Tom, Jerry"),
        _wmt("2", "a &lt;b> c", "l'été", "été"),
    ),
    "a.tmx": TMX,
    "a.tmx.gz": gzip.compress(TMX.encode("utf-16")),
    "cut.tmx": TMX[:-20],
    "entity.tmx": TMX.replace('SYSTEM "tmx14.dtd"', '[<!ENTITY amp2 SYSTEM "ref.txt">]').replace(
        "&amp;", "&amp2;"
    ),
    "entity.xml": '<!DOCTYPE a [<!ENTITY e "text">]><a><seg id="1">&e;</seg></a>',
    "other.xml": "<a>text</a>",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize(
    "corpus",
    [
        "src.sgm,ref.sgm",
        "bare.sgm,ref.sgm",
        "src.sgm,ref.txt",
        "src.xml,ref.xml",
        "wmt.xml",
        "a.tmx",
        "a.tmx.gz",
    ],
)
def test_each_form_gives_the_same_pairs(corpus):
    assert read(corpus) == PAIRS
    assert read(corpus, source_lang="en", target_lang="fr") == PAIRS


@pytest.mark.parametrize("corpus", ["wmt.xml", "a.tmx"])
def test_languages_choose_the_direction(corpus):
    assert read(corpus, source_lang="fr", target_lang="en") == [pair[::-1] for pair in PAIRS]
    for side in ("source", "target"):
        with pytest.raises(UserError, match=r"no (text in|column for) de"):
            read(corpus, **{"source_lang": "en", "target_lang": "fr", f"{side}_lang": "de"})


@pytest.mark.parametrize(
    "corpus", ["src.sgm,ref.sgm,second.sgm", "src.sgm,refs.sgm", "src.xml,refs.xml", "wmt2.xml"]
)
def test_several_references(corpus):
    assert read_references(corpus, DATA) == [
        ("Tom & Jerry", ["Tom et Jerry", "Tom, Jerry"]),
        ("a <b> c", ["l'été", "été"]),
    ]
    with pytest.raises(UserError, match="2 references"):
        read(corpus)


def test_one_reference_by_its_translator():
    assert [target for _, target in read("wmt2.xml", target_column="B")] == ["Tom, Jerry", "été"]


@pytest.mark.parametrize("name", ["src.sgm", "src.xml", "wmt2.xml", "a.tmx"])
def test_as_input_only_the_sources_are_read(name):
    data = override(DATA, {"source_lang": "en"})
    assert list(input_chunks(Path(name), data, 9)) == [[source for source, _ in PAIRS]]


def test_a_translation_unit_may_lack_a_language():
    Path("a.tmx").write_text(TMX.replace('<tuv xml:lang="fr"><seg>l\'été</seg></tuv>', ""), "utf-8")
    assert read("a.tmx") == [PAIRS[0], ("a <b> c", "")]


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("src.sgm", "only one side"),
        ("src.sgm,short.sgm", "2 segments and short.sgm has 1, and segment 1 of 'd2'"),
        ("refs.sgm,src.sgm", "twice"),
        ("cut.sgm,ref.sgm", "without </seg>"),
        ("cut.tmx", r"not well-formed.*line \d"),
        ("entity.tmx", "&amp2; .*not expanded"),
        ("entity.xml", "&e; .*not expanded"),
        ("other.xml", "no <seg>"),
    ],
)
def test_mistakes(corpus, message):
    with pytest.raises(UserError, match=message):
        read(corpus)
