"""BATS, the Bigger Analogy Test Set: a file of word pairs for each of 40 relations, and a sentence that states each."""

import re
from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import UserError
from data_prep.sources import tables
from data_prep.sources.folders import content_files
from data_prep.sources.lines import suffix_of
from data_prep.sources.options import Options

GROUPS = {"I": "inflection", "D": "derivation", "E": "encyclopaedic", "L": "lexical"}
CODE = re.compile(r"([IDEL])0?(10|[1-9])(?![0-9A-Z])")  # "I01 [noun - plural_reg].txt" and "I1.txt"
MOST_PAIRS = 500  # in a file. BATS has 50, and each pair is tried with every other's answer

# Each stops where its answer would come.
OPENINGS = {
    "I1": "The plural of {} is",
    "I2": "The plural of {} is",
    "I3": "The comparative of {} is",
    "I4": "The superlative of {} is",
    "I5": "The third person singular of {} is",
    "I6": "The present participle of {} is",
    "I7": "The past tense of {} is",
    "I8": "The third person singular of {} is",
    "I9": "The past tense of {} is",
    "I10": "The past tense of {} is",
    "D1": "Something with no {} is",
    "D2": "Something that is not {} is",
    "D3": "The adverb from {} is",
    "D4": "Something that is too {} is",
    "D5": "The quality of being {} is",
    "D6": "To {} again is to",
    "D7": "Something that one can {} is",
    "D8": "Someone whose role is to {} is a",
    "D9": "The noun from {} is",
    "D10": "The noun from {} is",
    "E1": "The city of {} is the capital of",
    "E2": "The language of {} is",
    "E3": "The city of {} is in the county of",
    "E4": "The nationality of {} was",
    "E5": "The occupation of {} was",
    "E6": "The young of the {} is the",
    "E7": "The sound of the {} is the",
    "E8": "The shelter of the {} is the",
    "E9": "The color of {} is",
    "E10": "The feminine of {} is",
    "L1": "The {} is a kind of",
    "L2": "The {} is a kind of",
    "L3": "One kind of {} is the",
    "L4": "The {} is made of",
    "L5": "The {} is a member of the",
    "L6": "One part of the {} is the",
    "L7": "A stronger word for {} is",
    "L8": "Another word for {} is",
    "L9": "The opposite of {} is",
    "L10": "The opposite of {} is",
}


@dataclass(frozen=True)
class Pair:
    word: str
    answers: tuple[str, ...]  # any of them is right
    opening: str  # "The opposite of hot is"

    def sentence(self, answer: str) -> str:
        return f"{self.opening} {answer}."


def read_bats(folder: Path) -> dict[str, list[Pair]]:
    """The pairs of each relation that has a file under the folder, by its code."""
    files: dict[str, Path] = {}
    for path in content_files(folder):
        found = suffix_of(path) == ".txt" and CODE.match(path.name.upper())
        if found and (first := files.setdefault(found[1] + found[2], path)) != path:
            raise UserError(f"{first} and {path} are the same relation: name a folder with one copy of BATS")
    if not files:
        raise UserError(f"{folder} is not a folder of BATS, with files such as 'I01 [noun - plural_reg].txt' or I1.txt")
    return {code: _pairs(files[code], opening) for code, opening in OPENINGS.items() if code in files}


def _pairs(path: Path, opening: str) -> list[Pair]:
    answers: dict[str, list[str]] = {}
    for number, row in tables.cells(path, Options(), "\t"):
        cells = [cell for cell in row if cell]
        listed = [answer for answer in map(_plain, cells[-1].split("/")) if answer]
        if len(cells) != 2 or "/" in cells[0] or not listed:
            raise UserError(f"{path}, line {number}: expected a word, a tab, and its answers with / between them")
        answers.setdefault(_plain(cells[0]), []).extend(listed)
        if len(answers) > MOST_PAIRS:
            raise UserError(f"{path} has more pairs than the limit of {MOST_PAIRS}")
    if not answers:
        raise UserError(f"{path} is empty")
    return [Pair(word, tuple(dict.fromkeys(listed)), opening.format(word)) for word, listed in answers.items()]


def _plain(word: str) -> str:
    return " ".join(word.lower().replace("_", " ").split())
