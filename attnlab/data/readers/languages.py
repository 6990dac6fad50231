"""The codes and names that people use for a language."""

import re

_LANGUAGES = """
    af afr afrikaans, am amh amharic, ar ara arabic, bg bul bulgarian, bn ben bengali,
    ca cat catalan, cs ces czech čeština, cy cym welsh, da dan danish dansk,
    de deu ger german deutsch allemand alemán, el ell greek,
    en eng english englisch anglais inglés, eo epo esperanto,
    es spa spanish español spanisch espagnol, et est estonian, eu eus basque, fa fas persian,
    fi fin finnish suomi, fr fra fre french français französisch francés, ga gle irish,
    gu guj gujarati, ha hau hausa, he heb hebrew, hi hin hindi, hr hrv croatian,
    hu hun hungarian magyar, id ind indonesian, is isl icelandic, it ita italian italiano,
    ja jpn japanese 日本語, kk kaz kazakh, ko kor korean 한국어, la lat latin, lt lit lithuanian,
    lv lav latvian, ms msa malay, ne nep nepali, nl nld dutch nederlands, no nor norwegian norsk,
    pl pol polish polski, pt por portuguese português, ro ron romanian, ru rus russian русский,
    sk slk slovak, sl slv slovenian, sr srp serbian, sv swe swedish svenska, sw swa swahili,
    ta tam tamil, te tel telugu, th tha thai, tr tur turkish türkçe, uk ukr ukrainian, ur urd urdu,
    vi vie vietnamese, yo yor yoruba, zh zho cmn chinese 中文, zu zul zulu
"""
_CODES = {name: names.split()[0] for names in _LANGUAGES.split(",") for name in names.split()}


def language_code(name: str) -> str | None:
    """Returns a known language's code: "de" for DE, de-AT, deu_Latn, German or German (de)."""
    match = re.fullmatch(r"([^\W_]+)(?:[-_][a-z]{2,4}| ?\([a-z_-]+\))?", name.casefold())
    return _CODES.get(match[1]) if match else None
