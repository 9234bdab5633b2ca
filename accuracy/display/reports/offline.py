"""What a report keeps of a notebook's HTML: nothing that runs or fetches."""

from __future__ import annotations

import re

import nh3
from bs4 import BeautifulSoup

_TAGS = """style section tfoot font label input progress meter audio video source
    svg g defs symbol use title clipPath linearGradient radialGradient stop marker image
    path line rect circle ellipse polygon polyline text tspan"""
_ATTRIBUTES = """id class style title open color value max width height type checked disabled for
    src href download controls viewBox preserveAspectRatio transform d points x y x1 x2 y1 y2 dx dy
    cx cy r rx ry offset opacity"""
_CLEANER = nh3.Cleaner(
    tags=nh3.ALLOWED_TAGS | set(_TAGS.split()),
    clean_content_tags={"script"},
    attributes=nh3.ALLOWED_ATTRIBUTES | {"*": set(_ATTRIBUTES.split())},
    generic_attribute_prefixes={"aria-", "clip-", "fill", "font-", "stop-", "stroke", "text-"},
    url_schemes={"data", "http", "https", "mailto"},
)
# nh3 does not read CSS. The page's content policy blocks whatever this misses.
_CSS_FETCH = re.compile(r"@import[^;]*;?|url\(\s*(?!\s*['\"]?\s*(?:data:|#))[^)]*\)", re.IGNORECASE)


def offline(body: str) -> BeautifulSoup:
    """The HTML, cleaned. A picture that is not embedded leaves a note in its place."""
    soup = BeautifulSoup(_CLEANER.clean(body), "html.parser")
    for tag in soup.select("[src]:not([src^='data:'])"):
        tag.replace_with(f"[not embedded: {tag['src']}]")
    for tag in soup.select("[style]"):
        tag["style"] = _CSS_FETCH.sub("", str(tag["style"]))
    for tag in soup.select("style"):
        tag.string = _CSS_FETCH.sub("", tag.get_text())
    return soup
