"""Parallel text: a sentence and its translation are a document of a prompt and a response."""

from collections.abc import Iterator

from data_prep.document import Document, LeftOut, Passage, Role
from data_prep.errors import UserError
from data_prep.fingerprints import normalised
from data_prep.sources.options import Options, column_name
from data_prep.sources.row import NoText, Row

PARALLEL = "parallel"


def sides(options: Options) -> tuple[str, str]:
    """The prompt's column and the response's."""
    prompt, response = column_name(options.prompt or "en"), column_name(options.response or "de")
    if prompt == response:
        raise UserError(f'the prompt and the response are both "{prompt}": give both ,prompt= and ,response=')
    return prompt, response


def of_row(row: Row, options: Options) -> Iterator[Document | LeftOut]:
    if isinstance(nested := row.values.get("translation"), dict):  # as Hugging Face has it
        row = Row.of(nested, row.origin)
    prompt, response = sides(options)
    if prompt not in row.values or response not in row.values:
        raise NoText(
            f'{row.origin}: "{prompt}" and "{response}" are not both among {list(row.values)!r:.200}; '
            "name the two columns after the path, as in ,prompt=NAME,response=NAME"
        )
    yield pair(row.text(prompt), row.text(response), row.origin)


def pair(prompt: str, response: str, origin: str) -> Document | LeftOut:
    prompt, response = prompt.strip(), response.strip()
    if not (prompt and response):
        return LeftOut("pair with an empty side", origin)
    # By the prompt's words alone: corpora repeat a sentence with other spacing, or with another translation.
    key = "pair " + normalised(prompt).decode()
    return Document((Passage(prompt, "concept", Role.PROMPT), Passage(response, "concept", Role.RESPONSE)), origin, key)
