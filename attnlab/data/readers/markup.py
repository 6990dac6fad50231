"""Translation memories in TMX, and test sets in the SGML and XML of WMT, NIST and IWSLT."""

import html
import html.parser
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lxml import etree
from ml_collections import ConfigDict

from attnlab.data.readers.formats import Record
from attnlab.data.readers.languages import language_code
from attnlab.data.readers.text import clean, format_suffix, read_chunks, read_lines, tidy
from attnlab.errors import UserError

log = logging.getLogger(__name__)

TEST_SET_SUFFIXES = (".sgm", ".sgml", ".xml")
_SETS = ("src", "ref", "hyp", "supplemental", "srcset", "refset", "tstset")
_FORMATTING_CODES = ("{*}bpt", "{*}ept", "{*}it", "{*}ph", "{*}ut")  # TMX's; they hold no text
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"


def tmx_records(path: Path, encoding: str) -> Iterator[Record]:
    """Each translation unit's texts by language, with the header's source language first."""
    source = ""
    for element in _xml_elements(path, encoding, ("{*}header", "{*}tu")):
        source = source or element.get("srclang", "").lower()
        texts: dict[str, str] = {}
        for variant in element.iterfind("{*}tuv"):
            etree.strip_elements(variant, *_FORMATTING_CODES, with_tail=False)
            language = (variant.get(_XML_LANG) or variant.get("lang", "")).lower()
            texts.setdefault(language, "".join(_text(path, s) for s in variant.iterfind("{*}seg")))
        if texts:
            yield element.sourceline, dict(sorted(texts.items(), key=lambda one: one[0] != source))
        while element.getprevious() is not None:  # keeps the memory bounded
            del element.getparent()[0]


def _xml_elements(path: Path, encoding: str, tags: Sequence[str]) -> Iterator[Any]:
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


def _text(path: Path, segment: Any) -> str:
    for entity in segment.iter(etree.Entity):
        raise UserError(
            f"{path}, line {segment.sourceline}: {entity.text} is none of XML's own entities, and "
            f"is not expanded. Write its text in its place."
        )
    return tidy(clean("".join(segment.itertext()), str(path), segment.sourceline))


class _Segment(NamedTuple):
    place: str  # its document and its id, which its translations share
    kind: str  # "src", "ref", another of `_SETS` cut to three letters, or ""
    language: str
    translator: str
    text: str


def read_sources(path: Path, data: ConfigDict) -> list[str]:
    """The texts of one side of a test set, in the file's order."""
    return list(_split(path, data)[0].values())


def read_test_set(
    paths: Sequence[Path], data: ConfigDict, keep_every_row: bool = False
) -> list[list[str]]:
    """Rows of a source and its references, from one file or from SOURCE,REFERENCE,... files.

    Under `keep_every_row`, a source without a reference gets an empty one.
    """
    sources, others = _split(paths[0], data)
    rows = {place: [text] for place, text in sources.items()}
    for path in paths[1:] or paths:
        references = _references(path, _segments(path, data) if paths[1:] else others, data)
        places = {one.place for one in references}
        if paths[1:] and (odd := sorted(places ^ sources.keys())):
            raise UserError(
                f"{paths[0]} has {len(rows)} segments and {path} has {len(places)}, and {odd[0]} "
                f"is in only one of them. Check that they are of the same test set."
            )
        for one in references:
            rows.setdefault(one.place, []).append(one.text)
    complete = [rows[place] for place in sources if rows[place][1:]]
    if not complete:
        raise UserError(f"{paths[0]} holds only one side. Give both, as in src.sgm,ref.sgm.")
    if keep_every_row:
        return [rows[place] if rows[place][1:] else [*rows[place], ""] for place in sources]
    if left_out := len(rows) - len(complete):  # WMT's files hold test suites too
        log.warning("%s: leaving out %d segments that have only one side.", paths[0], left_out)
    return complete


def _split(path: Path, data: ConfigDict) -> tuple[dict[str, str], list[_Segment]]:
    """The sources by place, and the other segments. `source_lang` may reverse the direction."""
    segments = _segments(path, data)
    found = _in_language(path, segments, data.source_lang)
    found = [one for one in found if one.kind == "src"] or found
    sources: dict[str, str] = {}
    for one in found:
        if one.place in sources:
            raise UserError(f"{path} has {one.place} twice, so it cannot be the source.")
        sources[one.place] = one.text
    taken = set(map(id, found))
    return sources, [one for one in segments if id(one) not in taken]


def _references(path: Path, segments: list[_Segment], data: ConfigDict) -> list[_Segment]:
    found = _in_language(path, segments, data.target_lang)
    found = [one for one in found if one.kind == "ref"] or found
    found = [one for one in found if one.translator == (data.target_column or None)] or found
    if len(languages := sorted({one.language for one in found})) > 1:
        raise UserError(f"{path} has references in {languages}. Set data.target_lang to one.")
    return found


def _in_language(path: Path, segments: list[_Segment], language: str) -> list[_Segment]:
    """All of them, if the file or the settings do not tell the language."""
    code = language_code(language)
    found = [one for one in segments if language and one.language.lower() == language.lower()]
    found = found or [one for one in segments if code and language_code(one.language) == code]
    if code and segments and not found and all(language_code(one.language) for one in segments):
        raise UserError(
            f"{path} has no text in {language}. Check the order of the files, and "
            f"data.source_lang and data.target_lang."
        )
    return found or segments


def _segments(path: Path, data: ConfigDict) -> list[_Segment]:
    """Without the outputs of systems, which WMT's XML holds beside the references."""
    if format_suffix(path) == ".xml":
        found = [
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
        found = _SgmlParser(path).parse(data.encoding)
    if not found:
        raise UserError(f"{path} has no <seg> elements. Name a TMX file .tmx, and plain text .txt.")
    segments = [_segment(tags, text, number) for number, (tags, text) in enumerate(found, start=1)]
    return [one for one in segments if one.kind not in ("hyp", "sup")]


def _segment(tags: Mapping[str, Mapping[str, str]], text: str, number: int) -> _Segment:
    """`tags` has the attributes of the <seg> and of the elements around it."""
    kind = next((name for name in _SETS if name in tags), "")
    group, doc = tags.get(kind, {}), tags.get("doc", {})
    place = f"segment {tags['seg'].get('id', number)} of {doc.get('docid') or doc.get('id', '')!r}"
    language = group.get("srclang" if kind == "srcset" else "trglang") or group.get("lang", "")
    translator = group.get("translator") or group.get("refid") or doc.get("sysid", "")
    return _Segment(place, kind[:3], language, translator, text)


class _SgmlParser(html.parser.HTMLParser):
    """These files are not XML: attributes may lack quotes, and text holds bare & and <."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._text = path, ""
        self._open: dict[str, dict[str, str]] = {}
        self._found: list[tuple[dict[str, Any], str]] = []

    def parse(self, encoding: str) -> list[tuple[dict[str, Any], str]]:
        self.feed("\n".join(read_lines(self._path, encoding)))
        if "seg" in self._open or any(re.search("(?i)<seg[ >]", text) for _, text in self._found):
            raise UserError(f"{self._path} has a <seg> without </seg>. It may be cut short.")
        return self._found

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
            self._found.append((dict(self._open), tidy(text)))
        self._open.pop(tag, None)
