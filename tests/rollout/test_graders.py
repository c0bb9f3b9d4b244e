"""Each built-in grader in both directions: a right answer passes as models write it, and a near miss never does."""

import asyncio
import csv
import json
import random
from argparse import Namespace
from fractions import Fraction

import pyarrow
import pyarrow.parquet
import pytest

from slime.config.sections import DataConfig, RewardConfig
from slime.core.errors import UsageError
from slime.data.prompt_rows import read_prompt_rows
from slime.rollout import rm_hub
from slime.utils.types import Sample


@pytest.fixture(scope="module", autouse=True)
def graders():
    yield
    rm_hub.close_graders()


def passes(rm_type, response, label, **metadata):
    sample = Sample(prompt="?", response=response, label=label, metadata=metadata)
    reward = asyncio.run(rm_hub.async_rm(Namespace(rm_type=rm_type, custom_rm_path=None), sample))
    assert rm_hub.take_grader_failures() == []
    return (reward["score"] if rm_type == "dapo" else reward) == 1


# A label, its right answers, and its wrong ones.
MATH = r"""
1.6e-19 :: 1.6\times10^{-19} | 16 \cdot 10^{-20} | 1.6 × 10⁻¹⁹ | 1.6e-19 \text{ C} :: 8.1\times10^{-12} | 0 | 1.7e-19
1e-400 :: 10^{-400} :: 0 | 0.0 | 2e-400
\frac{1}{2^{30}} :: 2^{-30} :: 0.0 | 0 | 2^{-31}
\frac{1}{3^{71}} :: 3^{-71} :: \frac{1}{3^{70}}
\frac{1}{3} :: 1/3 | 0.\overline{3} | \frac13 \approx 0.33 | \tfrac{2}{6} :: 0.333333 | 0.3333333333 | 0.33\ldots
0.3333333333333333 :: \frac{1}{3} :: 0.333333 | 0.3333333333333334
123456789012345.5 :: \frac{246913578024691}{2} :: 123456789012345.6 | 123456789012345
2^{100} :: 4^{50} | 1267650600228229401496703205376 :: 2^{100}+1 | 1.2676506002282294\times10^{30}
\pi :: π | 4\arctan(1) :: 3.141593 | 3.141592653589793 | \pi + 10^{-40} | \frac{355}{113}
\sqrt{2}+\sqrt{3} :: \sqrt{5+2\sqrt{6}} | √3 + √2 :: \sqrt{5} | \sqrt{5+2\sqrt{6}} + e^{-200}
e^{-50} :: \frac{1}{e^{50}} | \mathrm{e}^{-50} :: e^{-60} | 0
1 :: \log 2 + \log 5 | \sin^2 1 + \cos^2 1 | 2\sin 30^\circ :: \sin 90 | \tanh(50) | \cos(10^{-30})
5 :: 5 apples | 5\,\mathrm{cm}^2 | \text{5 km} | \$5.00 | x = 2 + 3 = 5 | f(2) = 5 | m + n = 5 :: 2(3) | 2 3 | 5_6
5 :: 5^\circ | \textbf{5} \text{ times} | \approx 5 | 5 \text{ km/h} :: 5t | 5m | 5ab | 5 \text{ million} | 5\text{k}
5 :: \mathbf{5}\text{ more pens} | \{5\} :: 5 \text{ or more} | 5 \text{ or } 6 | 5 \text{ (or 6)} | \text{not } 5 | 5!
5 :: \text{Area} = 5 :: 2x = 5 | x^2 = 5 | 4 = 5 | x = 4 = 5 | x > 5 | \pm 5 | 5 \text{ squared} | 5i | 5\pi | 5, 5
5 :: +5 | 05 :: 5\text{ and a half} | 5 \text{ thirds} | 5' | 5 \text{ at least} | 5x^0y | 5\ldots | (5, 0)
12 :: 12th | 12 m | 12\,\Omega | **12** | {12} | \text{Answer: } 12 | 12 \frac{\text{m}}{\text{s}} :: 12 \approx 13 | \sqrt{x} = 12
2 m :: 2m :: 2
-2 :: \sqrt[3]{-8} | -\$2 :: \sqrt{-4}
0 :: -0 | 0.0 \text{ m} :: 0 \text{ or more} | 10^{-30} | \frac{0}{0} | \emptyset
6 :: 2(3) | (2)(3) | 3! | \binom{4}{2} :: 3!! | 3 3
5000000 :: 5 \text{ million} | \$5 million | 5\,000\,000 | 5,000,000 \text{ people} :: 5 | 5 \text{ billion}
\frac{5}{2} :: 2\frac{1}{2} | 2 1/2 | 2½ | 2.5 | 5:2 :: 2\cdot\frac12 | 21/2 | -2\frac{1}{2}
\frac{1000}{3} :: \frac{1,000}{3} | 333\frac13 :: 333.333333
0.5 :: 50\% | .5 | 50 \text{ percent} :: 0.5\% | 5\% | 50
12.5\% :: 12.5 | 0.125 | \frac18 | 12.5 percent :: 0.125\% | 12.5 \text{ m} | 1250
5 \text{ cm} :: 5 | 5\text{ centimeters} | 5cm :: 5 \text{ m} | 5 \text{ cm}^2 | 50
9 \text{ cm}^2 :: 9 \text{ square centimeters} | 9\,\mathrm{cm^2} :: 9 \text{ cm}^3
3 \text{ mV} :: 3\,\mathrm{mV} :: 3 \text{ MV}
30^\circ :: 30 | 30° | 30^{\circ} | 30 \text{ degrees} :: 30 \text{ radians} | 30\%
52_8 :: 52_{8} | 52 :: 52_9
4:30 \text{ p.m.} :: 4:30 \text{ PM} | 4:30 :: 4:30 \text{ a.m.} | 2:15 \text{ p.m.}
1:2:3 :: 1 : 2 : 3 :: 1:3:2
2t :: t \cdot 2 | t + t :: 2 | 2T | 2s
x^2+2x+1 :: (x+1)^2 | y = (1+x)^2 :: x^2+2x+1.0000001 | (x+1)^2 + 10^{-20}x | (y+1)^2
\frac{x}{3} :: \frac13 x :: 0.333333x
xy :: yx | x \cdot y :: x | xz
R :: \text{R} :: r
2i :: (1+i)^2 | 2\mathrm{i} :: 2 | -2i
\infty :: +\infty | ∞ :: -\infty | \frac{1}{0}
y = 2x + 1 :: 2x + 1 | 2x - y + 1 = 0 | y - 1 = 2x :: y = 2x | x = 2y + 1 | 0 = 0 | y^2 = (2x+1)^2
x = 5 :: 5 | x = \frac{10}{2} :: y = 5 | x = -5
1, 2 :: 2, 1 | x = 1 \text{ or } x = 2 | 1 \text{ and } 2 | \{2, 1\} | x_1=2, x_2=1 :: 1 | 1, 2, 3 | 1, 1, 2 | 1, 2, \ldots
1 \pm \sqrt{2} :: 1-\sqrt2, 1+\sqrt2 | x = 1 ± √2 :: 1+\sqrt{2}
(1, 2) :: \left( 1,\ 2 \right) | (x, y) = (1, 2) | y = 2, x = 1 | 1 < x < 2 :: (2, 1) | [1, 2] | \{1, 2\} | y=1, x=2
(1,200) :: (1, 200) :: 1200
(1e-9, 2, 3) :: (10^{-9}, 2, 3) :: (0.0, 2, 3) | (10^{-9}, 3, 2) | (10^{-9}, 2)
(1,2),(3,4) :: (3, 4) \text{ and } (1, 2) :: (2,1),(4,3) | (1,2)
[1, 2] :: 1 \le x \le 2 | x \in [1, 2] | x \geq 1 \text{ and } x \leq 2 :: (1, 2] | 1, 2 | x \ge 1 \text{ or } x \le 2
(-\infty, 1) \cup (2, \infty) :: x < 1 \text{ or } x > 2 | (2,\infty)\cup(-\infty,1) :: x<1 \text{ and } x>2 | (2,\infty)
x > \frac{1}{3} :: 3x > 1 | (\frac13, \infty) | \frac13 < x :: x \ge \frac13 | x > 0.333333 | y > \frac13 | \frac13
1 < x < 2 :: 2 > x > 1 :: 1 < x | 1 < x < 2 < 0
x + y < 1 :: 1 > y + x :: x + y > 1 | x + y \le 1
\begin{pmatrix} 1e-9 \\ 2 \end{pmatrix} :: \begin{pmatrix}1e-9\\2\end{pmatrix} :: \begin{pmatrix} 0 \\ 2 \end{pmatrix}
\begin{pmatrix} 1/3 \\ 2 \end{pmatrix} :: \begin{bmatrix}\frac13\\2\end{bmatrix} :: \begin{bmatrix}0.333333\\2\end{bmatrix}
\text{Evelyn} :: Evelyn | \text{evelyn} | \textbf{Evelyn} :: Evenly | \text{not Evelyn}
no :: \text{No} | No. :: on | yes
\text{(C)} :: C | (C) | \textbf{(C)} :: D | C, D
"""  # noqa: E501, RUF001


@pytest.mark.parametrize("case", MATH.strip().splitlines(), ids=lambda case: case.partition(" :: ")[0])
def test_math_passes_the_same_value_and_no_other(case):
    label, right, wrong = (part.split(" | ") for part in case.split(" :: "))
    assert [answer for answer in right + wrong if passes("math", rf"So \boxed{{{answer}}}.", label[0])] == right


def spellings(value, chance):
    """A fraction whose denominator is a power of ten, as models write it."""
    places = len(str(value.denominator)) * 4
    digits = value * 10**places
    plain = f"{int(digits):0{places + 1}d}"
    decimal = f"{plain[:-places]}.{plain[-places:]}".rstrip("0").rstrip(".")
    forms = [decimal, rf"\frac{{{value.numerator}}}{{{value.denominator}}}", rf"{digits} \times 10^{{-{places}}}"]
    return chance.choice(["{}", "x = {}", r"{} \text{{ kg}}", r"\left({}\right)"]).format(chance.choice(forms))


@pytest.mark.parametrize(
    "rm_type, layout",
    [("math", r"\boxed{%s}"), ("deepscaler", r"</think>So $\boxed{%s}$."), ("dapo", "**Answer:** $%s$.<|im_end|>")],
)
def test_generated_near_misses_earn_nothing(rm_type, layout):
    chance = random.Random(rm_type)
    for _ in range(25):
        value = chance.randint(1, 99_999) * Fraction(10) ** chance.randint(-22, 22)
        label = spellings(value, chance)
        assert passes(rm_type, layout % spellings(value, chance), label), label
        step = value / 10 ** chance.choice([1, 5, 7, 12, 20])
        for miss in value + step, value - step, value * 10, Fraction(0):
            assert not passes(rm_type, layout % spellings(miss, chance), label), (label, miss)


@pytest.mark.parametrize(
    "response, is_right",
    [
        ("Answer: **18**.", True),
        ("**Answer**: 18 eggs", True),
        ("Answer: **18** eggs", True),
        ("Answer: \\(18\\) dollars.", True),
        ("Answer:\n$$\n18\n$$\nDone.", True),
        ("<answer>Answer: `18`</answer>", True),
        ("Answer: 18\nA common wrong answer: 17", True),
        ("Answer: 18 or 19", False),
        ("Answer: 18...", False),
        ("Answer: 18 thousand", False),
        ("Answer: -18", False),
    ],
)
def test_dapo_reads_the_line_as_models_write_it(response, is_right):
    assert passes("dapo", response, 18) == is_right


@pytest.mark.parametrize(
    "label, right, wrong",
    [
        ("3.14", "3.140.", "314"),
        ("-5", "\N{MINUS SIGN}5", "5"),
        ("1/2", "(1/2)", "12"),
        ("0.5", ".5", "5"),
        ("1,000", "$1000.00", "1.000"),
        ("1e-05", "0.00001", "1e05"),
        ("1990-95", "1990\N{EN DASH}95", "199095"),
        ("C++", "c++.", "C"),
        ("vitamin A", "Vitamin A!", "vitamin"),
        ("O'Neil", "\u201cO\u2019Neil\u201d", "Neil"),
        ("Paris", "<think>Rome, or Lyon?</think>\n\n**Paris**<|im_end|>", "<think>Paris"),
        ("New York", r"\text{New York}", "York"),
    ],
)
def test_f1_drops_only_punctuation_without_meaning(label, right, wrong):
    assert (passes("f1", right, label), passes("f1", wrong, label)) == (True, False)


CHOICES = ["green", "dark green", "A red dwarf", "12"]
CHOSEN = {
    "B": [
        "So \\boxed{v = \\sqrt{2 m C}}.\n\nAnswer: B",
        "Answer: B\nCheck: \\boxed{C V^2} and \\boxed{12}",
        "First \\boxed{A}. No.\n**Final Answer:** B) dark green",
        "Answer: A\nOn reflection, \\boxed{\\textbf{(B)}\\ \\text{dark green}}",
        "The answer is $\\boxed{B}$, not C.",
        "### Answer\n\n**B**",
        "<answer>B</answer>",
        '{"answer": "B"}',
        "answer: (b)",
        "The correct option is B. Vitamin C plays no part.",
        "The answer would be option B, and C is wrong.",
        "Answer: B. If the answer is C, it would glow.",
        "I'll go with B",
        "答案是B。",
        "B. dark green\n\nIt absorbs at 25 C.",
        "A) is too light.\nC) is a star.\n\nSo B.",
        "Option B is correct. Option D is wrong.",
        "Answer: dark green",
        "Answer: B\nI hope this helps.",
        "Answer: B, I think.",
        "It looks dark green to me.",
    ],
    "A": ["Answer: A since it is light", "The answer is (A) green", "It is green."],
    "C": ["Answer: A red dwarf", "C"],
    "D": ["\\boxed{12.0}", "Answer: A\nNo, the answer is \\boxed{12}", "We get 3 times 4, or 12."],
    "": [
        "So \\boxed{v = \\sqrt{2 m C}}.",
        "It boils at 100 C",
        "Answer: A or B",
        "Answer: B, C",
        "Answer: (B)/(C)",
        "Answer: A B C D",
        "\\boxed{A, B}",
        "\\boxed{AB}",
        "Answer: B\nNo. Answer: E",
        "The answer is not B.",
        "It is not dark green.",
        "Option D is wrong.",
        "B is correct. C is correct.",
        "Neither A nor B is correct.",
        "A) green\nB) dark green",
        "A\nB\nC\nD",
        "The answer is C = 5 F.",
        "The answer is D-glucose.",
        "<think>Perhaps the answer is B",
        "Take 12 from 20, and then",
    ],
}


@pytest.mark.parametrize("letter, response", [(letter, text) for letter, texts in CHOSEN.items() for text in texts])
def test_gpqa_takes_only_the_stated_choice(letter, response):
    assert "".join(label for label in "ABCD" if passes("gpqa", response, label, choices=CHOICES)) == letter


@pytest.mark.parametrize(
    "choices",
    [
        ["CO", "Co"],
        '["CO", "Co"]',
        {"B": "Co", "A": "CO", "C": None},
        {"text": ["CO", "Co"], "label": ["A", "B"]},
        [None, "Co"],
    ],
)
def test_gpqa_choices_keep_their_letters(choices):
    assert [passes("gpqa", response, "Co", choices=choices) for response in "AB"] == [False, True]


def rows_in_each_format(folder, label, metadata):
    row = {"input": "?", "label": label, "metadata": json.dumps(metadata)}
    (folder / "a.jsonl").write_text(json.dumps(row))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "a.parquet")
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    for path in sorted(folder.glob("a.*")):
        yield from read_prompt_rows(DataConfig(prompt_data=str(path), label_key="label"))


@pytest.mark.parametrize(
    "rm_type, label, right, wrong",
    [
        ("math", 1.6e-19, r"\boxed{1.6 \cdot 10^{-19}}", r"\boxed{0}"),
        ("math", 1e22, r"\boxed{10^{22}}", r"\boxed{10^{22}+1}"),
        ("math", 2 / 3, r"\boxed{\frac23}", r"\boxed{0.666667}"),
        ("math", [r"\frac{1}{2}"], r"\boxed{0.5}", r"\boxed{2}"),
        ("math", [18], r"\boxed{18}", r"\boxed{19}"),
        ("f1", 1889.0, "1889", "18890"),
        ("f1", 1e-7, "0.0000001", "1e7"),
        ("f1", ["New York", "NYC"], "nyc", "New York NYC"),
        ("gpqa", 1.0, "B", "A"),
        ("gpqa", 12, "D", "B"),
        ("gpqa", ["C"], "C", "A"),
    ],
)
def test_a_label_means_the_same_in_each_format(tmp_path, rm_type, label, right, wrong):
    for row in rows_in_each_format(tmp_path, label, {"choices": CHOICES}):
        assert [passes(rm_type, text, row.label, **row.metadata) for text in (right, wrong)] == [True, False], row.place


@pytest.mark.parametrize(
    "rm_type, label, cause",
    [
        ("gpqa", 2, "the index of C or the text of B"),
        ("math", ["1", "2"], "not of one answer"),
        ("math", float("nan"), "missing|finite"),
        ("f1", float("nan"), "missing|finite"),
        ("math", "n/a", "missing"),
        ("f1", "?!", "punctuation"),
    ],
)
def test_an_ambiguous_label_is_refused_in_each_format(tmp_path, rm_type, label, cause):
    for row in rows_in_each_format(tmp_path, label, {"choices": [1, 2, 3]}):
        with pytest.raises(UsageError, match=rf"(line|row) \d.*({cause})"):
            rm_hub.check_reward(RewardConfig(rm_type=rm_type), row)
