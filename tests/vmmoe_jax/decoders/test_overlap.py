import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from vmmoe_jax.decoders.overlap import bleu, rouge_l


def test_english_scores_are_those_of_the_libraries_at_their_defaults():
    ours = ["The cat sat on a mat_2, didn't it?", "", "A dog went to the river at 3.30."]
    theirs = ["the cat sat on the mat, did it?", "Nothing.", "A dog went to the house at 3.30."]
    assert 0 < bleu(ours, theirs) == sacrebleu.corpus_bleu(ours, [theirs]).score
    each = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(theirs, ours, strict=True)]
    assert rouge_l(ours, theirs) == pytest.approx(100 * sum(each) / 3)


@pytest.mark.parametrize("text", ["Кошка спит на тёплом окне", "今天的天气很好", "बिल्ली घर में सो रही", ") ] } ; )"])
def test_text_in_any_script_matches_itself_and_partly_matches_its_opening(text):
    for score in (bleu, rouge_l):
        assert score([text], [text]) == pytest.approx(100)
        assert 50 < score([text[:-2]], [text]) < 100
