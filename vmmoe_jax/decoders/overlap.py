"""How many words decoded texts share with their references, from 0 to 100."""

from collections.abc import Sequence
from statistics import fmean

from data_prep.errors import needs_extra

with needs_extra("decode"):
    import regex
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics import BLEU

# These scripts put no spaces between words, so each character stands for one.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")


def bleu(hypotheses: Sequence[str], references: Sequence[str], *, order: int = 4) -> float:
    """sacrebleu's corpus BLEU on n-grams up to `order`, at its defaults: case counts, and so does punctuation."""
    pairs = [(_spaced(ours), _spaced(theirs)) for ours, theirs in zip(hypotheses, references, strict=True)]
    # `force` only silences a warning about text that looks tokenised, as code does.
    metric = BLEU(force=True, max_ngram_order=order)
    score = metric.corpus_score([ours for ours, _ in pairs], [[theirs for _, theirs in pairs]]).score
    return min(score, 100.0)  # a perfect score comes out a rounding error higher


def rouge_l(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    """The mean over pairs of ROUGE-L's F-measure, on lower-case words, without stemming."""
    scorer = RougeScorer(["rougeL"], tokenizer=_Words())
    pairs = zip(references, hypotheses, strict=True)
    return 100 * fmean(scorer.score(reference, hypothesis)["rougeL"].fmeasure for reference, hypothesis in pairs)


class _Words:
    """Agrees with rouge-score's tokenizer on ASCII, but keeps the other letters, which that one drops."""

    def tokenize(self, text: str) -> list[str]:
        # A line of code may be all symbols, and should still match itself.
        return _WORD.findall(_spaced(text.lower())) or text.split()


def _spaced(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)
