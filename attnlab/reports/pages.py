"""Fills HTML templates. Each page holds its figures, and needs no other file."""

import base64

import jinja2
from matplotlib.figure import Figure

from attnlab.reports.figures import render


def fill_page(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(template).render(**values)


def data_uri(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode()
