"""Translation memories in TMX, and test sets in the SGML and XML of WMT, NIST and IWSLT."""

import html
import html.parser
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from lxml import etree
from ml_collections import ConfigDict

from attnlab.data.readers.formats import Record
from attnlab.data.readers.languages import language_code
from attnlab.data.readers.text import (
    clean,
    format_suffix,
    normalise_spaces,
    read_chunks,
    read_lines,
)
from attnlab.errors import UserError

log = logging.getLogger(__name__)

TEST_SET_SUFFIXES = (".sgm", ".sgml", ".xml")
_SETS = ("src", "ref", "hyp", "supplemental", "srcset", "refset", "tstset")
_FORMATTING_CODES = ("{*}bpt", "{*}ept", "{*}it", "{*}ph", "{*}ut")  # TMX's; they hold no text
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"


def tmx_records(path: Path, encoding: str) -> Iterator[Record]:
    """Yields each translation unit's texts by language, with the header's source first."""
    source = ""
    for element in _xml_elements(path, encoding, ("{*}header", "{*}tu")):
        source = source or element.get("srclang", "").lower()
        texts: dict[str, str] = {}
        for variant in element.iterfind("{*}tuv"):
            etree.strip_elements(variant, *_FORMATTING_CODES, with_tail=False)
            language = (variant.get(_XML_LANG) or variant.get("lang", "")).lower()
            texts.setdefault(language, "".join(_text(path, s) for s in variant.iterfind("{*}seg")))
        if texts:
            yield (
                element.sourceline,
                dict(sorted(texts.items(), key=lambda item: item[0] != source)),
            )
        while element.getprevious() is not None:  # keeps the memory bounded
            del element.getparent()[0]


def _xml_elements(path: Path, encoding: str, tags: Sequence[str]) -> Iterator[etree._Element]:
    parser = etree.XMLPullParser(
        tag=tags, encoding="utf-8", resolve_entities=False, load_dtd=False, no_network=True
    )
    try:
        for index, chunk in enumerate(read_chunks(path, encoding)):
            parser.feed((chunk if index else chunk.lstrip()).encode())
            yield from (element for _, element in parser.read_events())
        parser.close()
    except etree.XMLSyntaxError as error:
        raise UserError(
            f"{path} is not well-formed XML: {error.msg}. Mend that line. A test set with a bare & "
            f"or < in its text can be read as SGML, if you name it .sgm."
        ) from None


def _text(path: Path, segment: etree._Element) -> str:
    for entity in segment.iter(etree.Entity):
        raise UserError(
            f"{path}, line {segment.sourceline}: {entity.text} is none of XML's own entities, and "
            f"is not expanded. Write its text in its place."
        )
    return normalise_spaces(clean("".join(segment.itertext()), str(path), segment.sourceline))


class _Segment(NamedTuple):
    place: str  # its document and its id, which its translations share
    kind: str  # "src", "ref", another of `_SETS` cut to three letters, or ""
    language: str
    translator: str
    text: str


def read_sources(path: Path, data: ConfigDict) -> list[str]:
    """Returns the texts of one side of a test set, in the file's order."""
    return list(_split(path, data)[0].values())


def read_test_set(
    paths: Sequence[Path], data: ConfigDict, keep_every_row: bool = False
) -> list[list[str]]:
    """Returns rows of a source and its references, from one file or SOURCE,REFERENCE files.

    Under `keep_every_row`, a source without a reference gets an empty segment.
    """
    sources, others = _split(paths[0], data)
    rows = {place: [text] for place, text in sources.items()}
    for path in paths[1:] or paths:
        references = _references(path, _segments(path, data) if paths[1:] else others, data)
        places = {segment.place for segment in references}
        if paths[1:] and (odd := sorted(places ^ sources.keys())):
            raise UserError(
                f"{paths[0]} has {len(rows)} segments and {path} has {len(places)}, and {odd[0]} "
                f"is in only one of them. Check that they are of the same test set."
            )
        for segment in references:
            rows.setdefault(segment.place, []).append(segment.text)
    complete = [rows[place] for place in sources if rows[place][1:]]
    if not complete:
        raise UserError(f"{paths[0]} holds only one side. Give both, as in src.sgm,ref.sgm.")
    if keep_every_row:
        return [rows[place] if rows[place][1:] else [*rows[place], ""] for place in sources]
    if left_out := len(rows) - len(complete):  # WMT's files hold test suites too
        log.warning("%s: leaving out %d segments that have only one side.", paths[0], left_out)
    return complete


def _split(path: Path, data: ConfigDict) -> tuple[dict[str, str], list[_Segment]]:
    """Returns the sources by place, and the other segments. `source_lang` may swap the sides."""
    segments = _segments(path, data)
    source_segments = _in_language(path, segments, data.source_lang)
    source_segments = [
        segment for segment in source_segments if segment.kind == "src"
    ] or source_segments
    sources: dict[str, str] = {}
    for segment in source_segments:
        if segment.place in sources:
            raise UserError(f"{path} has {segment.place} twice, so it cannot be the source.")
        sources[segment.place] = segment.text
    taken = set(map(id, source_segments))
    return sources, [segment for segment in segments if id(segment) not in taken]


def _references(path: Path, segments: list[_Segment], data: ConfigDict) -> list[_Segment]:
    references = _in_language(path, segments, data.target_lang)
    references = [segment for segment in references if segment.kind == "ref"] or references
    references = [
        segment for segment in references if segment.translator == (data.target_column or None)
    ] or references
    if len(languages := sorted({segment.language for segment in references})) > 1:
        raise UserError(f"{path} has references in {languages}. Set data.target_lang to one.")
    return references


def _in_language(path: Path, segments: list[_Segment], language: str) -> list[_Segment]:
    """Returns the segments in a language, or all if the file or the settings name none."""
    code = language_code(language)
    matching = [
        segment for segment in segments if language and segment.language.lower() == language.lower()
    ]
    matching = matching or [
        segment for segment in segments if code and language_code(segment.language) == code
    ]
    if (
        code
        and segments
        and not matching
        and all(language_code(segment.language) for segment in segments)
    ):
        raise UserError(
            f"{path} has no text in {language}. Check the order of the files, and "
            f"data.source_lang and data.target_lang."
        )
    return matching or segments


def _segments(path: Path, data: ConfigDict) -> list[_Segment]:
    """Reads a test set's segments, without the systems' outputs that WMT's XML also holds."""
    if format_suffix(path) == ".xml":
        tagged_texts = [
            (
                {
                    etree.QName(up).localname.lower(): up.attrib
                    for up in (seg, *seg.iterancestors())
                },
                _text(path, seg),
            )
            for seg in _xml_elements(path, data.encoding, ["{*}seg"])
        ]
    else:
        tagged_texts = _SgmlParser(path).parse(data.encoding)
    if not tagged_texts:
        raise UserError(f"{path} has no <seg> elements. Name a TMX file .tmx, and plain text .txt.")
    segments = [
        _segment(tags, text, number) for number, (tags, text) in enumerate(tagged_texts, start=1)
    ]
    return [segment for segment in segments if segment.kind not in ("hyp", "sup")]


def _segment(tags: Mapping[str, Mapping[str, str]], text: str, number: int) -> _Segment:
    """Builds a segment. `tags` has the attributes of the <seg> and of the elements around it."""
    kind = next((name for name in _SETS if name in tags), "")
    group, doc = tags.get(kind, {}), tags.get("doc", {})
    place = f"segment {tags['seg'].get('id', number)} of {doc.get('docid') or doc.get('id', '')!r}"
    language = group.get("srclang" if kind == "srcset" else "trglang") or group.get("lang", "")
    translator = group.get("translator") or group.get("refid") or doc.get("sysid", "")
    return _Segment(place, kind[:3], language, translator, text)


class _SgmlParser(html.parser.HTMLParser):
    """Parses SGML test sets, whose attributes may lack quotes, and whose text has bare & and <."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._text = path, ""
        self._open: dict[str, dict[str, str]] = {}
        self._tagged_texts: list[tuple[dict[str, dict[str, str]], str]] = []

    def parse(self, encoding: str) -> list[tuple[dict[str, dict[str, str]], str]]:
        self.feed("\n".join(read_lines(self._path, encoding)))
        if "seg" in self._open or any(
            re.search("(?i)<seg[ >]", text) for _, text in self._tagged_texts
        ):
            raise UserError(f"{self._path} has a <seg> without </seg>. It may be cut short.")
        return self._tagged_texts

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._open[tag], self._text = {name: value or "" for name, value in attrs}, ""
        if tag == "seg":
            self.set_cdata_mode(tag)  # so that <unk> is text

    def handle_data(self, data: str) -> None:
        self._text += data

    def handle_endtag(self, tag: str) -> None:
        if tag == "seg" and tag in self._open:
            self.clear_cdata_mode()
            # Only with the semicolon: HTML would also decode the "&copy" in an address.
            text = re.sub(r"&#?\w+;", lambda match: html.unescape(match[0]), self._text)
            self._tagged_texts.append((dict(self._open), normalise_spaces(text)))
        self._open.pop(tag, None)
