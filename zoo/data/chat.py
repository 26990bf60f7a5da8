"""Chat templates: Hugging Face's dialect of Jinja, rendered in a sandbox."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from zoo.errors import ZooError

DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role }}:\n{{ message.content }}{{ eos_token if message.role == 'assistant' }}\n"
    "{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)


def render(template: str, variables: Mapping[str, Any]) -> str:
    """The text that `template` makes of `variables`."""
    try:
        return _compile(template).render(variables)
    except Exception as error:  # a template is a program, and can raise anything
        cause = " ".join(str(error).split())
        raise ZooError(f"the chat template failed ({cause}): correct the messages or the template") from error


@functools.cache
def _compile(template: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own tojson escapes HTML and sorts keys, which no model was trained on.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # A `generation` block only marks the assistant's text, so any block that prints its body can stand in.
    template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", template)
    return sandbox.from_string(template, globals={"raise_exception": _refuse})


def _refuse(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))
