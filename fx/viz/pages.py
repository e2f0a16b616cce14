"""Self-contained HTML pages, rendered from templates with autoescaping."""

import base64
from html import escape

import jinja2


def to_data_url(content: bytes, mime_type: str = "image/png") -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"


def render_page(template: str, **context: object) -> str:
    loader = jinja2.PackageLoader("fx.viz")
    env = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return env.get_template(template).render(context)


def format_iframe(html: str) -> str:
    """Embed the page `html` in a sandboxed iframe, which isolates it from a notebook."""
    return (
        f'<iframe srcdoc="{escape(html)}" sandbox="allow-scripts allow-downloads" '
        'style="width: 100%; height: 640px; border: 1px solid #ddd"></iframe>'
    )
