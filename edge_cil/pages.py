"""Reports as HTML that needs no other file. All that is given as text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 66rem; padding: 0 1rem; color: #222 }
table { border-collapse: collapse; display: block; overflow-x: auto; margin: 1.5em 0 }
th, td { border-bottom: 1px solid #ddd; padding: .25em .7em; text-align: left; font-variant-numeric: tabular-nums }
h2 { font-size: 1.1em; margin-top: 2em } img { max-width: 100% } svg { width: 100%; font-size: 13px }
"""


def document(title: str, markup: Iterable[str]) -> str:
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    return "\n".join(
        [head, element("title", title), f"<style>{STYLE}</style>", element("h1", title), *markup, "</html>"]
    )


def element(tag: str, text: object) -> str:
    return f"<{tag}>{escape('-' if text is None else str(text))}</{tag}>"


def html_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[element("th", one) for one in headings], *([element("td", cell) for cell in row] for row in rows)]
    return f"<table>{''.join('<tr>' + ''.join(line) + '</tr>' for line in lines)}</table>"
